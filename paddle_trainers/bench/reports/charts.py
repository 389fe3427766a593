"""The geometry of the report's charts. The template turns it into SVG, so the page needs no script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_trainers.bench.gate.verdict import Finding

LEFT, RIGHT, TOP, BOTTOM = 50, 330, 10, 160  # the plot area, in a picture of 344 x 196
MOST_POINTS = 280


@dataclass(frozen=True)
class Series:
    label: str
    colour: int
    steps: np.ndarray
    values: np.ndarray
    weights: np.ndarray | None = None  # seconds, for a rate: a stretch then shows its count over its time
    marked: bool = False


def line_chart(title: str, series: Sequence[Series], *, from_zero: bool = False) -> dict[str, Any] | None:
    """None if there is nothing to draw. A long series becomes the mean of each stretch, in a band of its extremes."""
    thinned = [(item, points) for item in series if (points := _thin(item)).size]
    if not thinned:
        return None
    steps, _, lows, highs = np.concatenate([points for _, points in thinned], axis=1)
    low, high = float(lows.min()), float(highs.max())
    logarithmic = not from_zero and low > 0 and high > 50 * low
    if logarithmic:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        stride = math.ceil((last - first) / 5)
        y_ticks = [10.0**power for power in range(first, last + stride, stride)]
    else:
        y_ticks = _ticks(min(low, 0) if from_zero else low, high)
    x_range = (steps.min(), steps.max()) if steps.max() > steps.min() else (steps[0] - 1, steps[0] + 1)
    x_ticks = [tick for tick in _ticks(*x_range) if x_range[0] <= tick <= x_range[1] and tick == int(tick)]
    warp = np.log10 if logarithmic else np.asarray

    def x_of(values: Any) -> Any:
        return np.interp(values, x_range, (LEFT, RIGHT)).round(1)

    def y_of(values: Any) -> Any:
        return np.interp(warp(values), warp([y_ticks[0], y_ticks[-1]]), (BOTTOM, TOP)).round(1)

    def path(xs: np.ndarray, ys: np.ndarray) -> str:
        return " ".join(f"{x:g},{y:g}" for x, y in zip(x_of(xs), y_of(ys), strict=True))

    lines = []
    for item, (at, means, least, most) in thinned:
        marked = len(at) == 1 or (item.marked and len(at) <= 40)
        lines.append(
            {
                "label": item.label,
                "colour": item.colour,
                "points": path(at, means),
                "band": path(np.r_[at, at[::-1]], np.r_[least, most[::-1]]) if (least < most).any() else "",
                "marks": list(zip(x_of(at), y_of(means), means, strict=True)) if marked else [],
            }
        )
    gaps = sum(int((~np.isfinite(item.values)).sum()) for item in series)
    return {
        "title": title,
        "remark": ", ".join(filter(None, ["log scale" if logarithmic else "", f"{gaps:,} not finite" if gaps else ""])),
        "lines": lines,
        "x_ticks": [(x_of(tick), _label(tick)) for tick in x_ticks],
        "y_ticks": [(y_of(tick), _label(tick)) for tick in y_ticks],
    }


def interval_plot(finding: Finding) -> dict[str, Any] | None:
    """A ratio and its interval beside "no change" and the limit, as positions from 0 to 100."""
    if finding.ratio is None or finding.tolerance is None:
        return None
    ratio, limit = finding.ratio, 1 + finding.tolerance
    low, high = (ratio, ratio) if finding.low is None or finding.high is None else (finding.low, finding.high)
    # An interval far wider than the question at hand runs off the edge.
    ends = [1 - finding.tolerance, limit + finding.tolerance, ratio, max(low, ratio / 2), min(high, ratio * 2)]
    margin = (max(ends) - min(ends)) * 0.06 or 0.01
    span = (min(ends) - margin, max(ends) + margin)
    places = {"same": 1, "limit": limit, "ratio": ratio, "low": low, "high": high}
    return {name: round(float(np.interp(value, span, (0, 100))), 2) for name, value in places.items()}


def _thin(series: Series) -> np.ndarray:
    """Rows of step, mean, least and most."""
    kept = np.isfinite(series.values) & (np.abs(series.values) < 1e200)
    steps, values = series.steps[kept], series.values[kept]
    if len(steps) <= MOST_POINTS:
        return np.array([steps, values, values, values])
    weights = np.ones(len(steps)) if series.weights is None else series.weights[kept]
    starts = np.linspace(0, len(steps), MOST_POINTS, endpoint=False).astype(int)
    middles = (steps[starts] + steps[np.r_[starts[1:], len(steps)] - 1]) / 2
    means = np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)
    return np.array([middles, means, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)])


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers, evenly spaced, from at most `low` to at least `high`."""
    if high - low <= 1e-4 * abs(high):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
    rough = (high - low) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * (1 - 1e-9))
    first, last = math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9)
    return [float(f"{count * stride:.12g}") for count in range(first, last + 1)]


def _label(value: float) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e3:g}k" if abs(value) < 1e6 else f"{value / 1e6:g}M"
    if value and not 1e-3 <= abs(value) < 1e9:
        digits, _, power = f"{value:.3e}".partition("e")
        return f"{float(digits):g}e{int(power)}"
    return f"{value:g}"
