"""The geometry of a line chart. parts.html.jinja turns it into SVG, so the page needs no script."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.bench.reports.ticks import linear_ticks, logarithmic_ticks, tick_label

MAX_POINTS = 280
_MAX_MARKS = 40


@dataclass(frozen=True)
class PlotArea:
    left: int
    right: int
    top: int
    bottom: int


PLOT_AREA = PlotArea(left=50, right=330, top=10, bottom=160)  # in a picture of 344 x 196


@dataclass(frozen=True)
class Series:
    """What to draw. `colour` is an index into the page's palette."""

    label: str
    colour: int
    steps: np.ndarray
    values: np.ndarray
    weights: np.ndarray | None = None  # seconds, for a rate: a stretch then shows its count over its time
    marked: bool = False  # with a dot at each point


@dataclass(frozen=True)
class ThinnedSeries:
    """At most MAX_POINTS points, each of which stands for a stretch of steps."""

    series: Series
    steps: np.ndarray
    means: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


@dataclass(frozen=True)
class ChartLine:
    label: str
    colour: int
    points: str  # of an SVG polyline
    band: str  # of an SVG polygon around the extremes; empty if no point stands for several values
    marks: list[tuple[float, float, float]]  # x, y and value


@dataclass(frozen=True)
class LineChart:
    title: str
    remark: str
    lines: list[ChartLine]
    x_ticks: list[tuple[float, str]]  # position and label
    y_ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class _Axis:
    """Maps the values from `low` to `high` onto the picture's coordinates from `start` to `end`."""

    low: float
    high: float
    start: int
    end: int
    ticks: list[float]
    logarithmic: bool = False

    def positions(self, values: np.ndarray) -> np.ndarray:
        limits = np.array([self.low, self.high])
        if self.logarithmic:
            values = np.log10(values)
            limits = np.log10(limits)
        return np.interp(values, limits, (self.start, self.end)).round(1)

    def labelled_ticks(self) -> list[tuple[float, str]]:
        positions = self.positions(np.array(self.ticks))
        return [(position, tick_label(tick)) for position, tick in zip(positions, self.ticks, strict=True)]


def line_chart(title: str, series: Sequence[Series], *, from_zero: bool = False) -> LineChart | None:
    """None if there is nothing to draw. A long series becomes the mean of each stretch, in a band of its extremes."""
    thinned = [thin(item) for item in series]
    drawn = [item for item in thinned if item.steps.size]
    if not drawn:
        return None
    x_axis = _step_axis(drawn)
    y_axis = _value_axis(drawn, from_zero=from_zero)

    remarks = []
    if y_axis.logarithmic:
        remarks.append("log scale")
    not_finite = sum(np.count_nonzero(~np.isfinite(item.values)) for item in series)
    if not_finite:
        remarks.append(f"{not_finite:,} not finite")

    return LineChart(
        title=title,
        remark=", ".join(remarks),
        lines=[_line(item, x_axis, y_axis) for item in drawn],
        x_ticks=x_axis.labelled_ticks(),
        y_ticks=y_axis.labelled_ticks(),
    )


def thin(series: Series) -> ThinnedSeries:
    """Drop the values that cannot be drawn, and merge the rest into stretches if they are too many."""
    drawable = np.isfinite(series.values) & (np.abs(series.values) < 1e200)
    steps = series.steps[drawable]
    values = series.values[drawable]
    if len(steps) <= MAX_POINTS:
        return ThinnedSeries(series, steps, means=values, lows=values, highs=values)

    weights = np.ones(len(steps)) if series.weights is None else series.weights[drawable]
    starts = np.linspace(0, len(steps), MAX_POINTS, endpoint=False).astype(int)
    ends = np.append(starts[1:], len(steps))
    return ThinnedSeries(
        series,
        steps=(steps[starts] + steps[ends - 1]) / 2,
        means=np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts),
        lows=np.minimum.reduceat(values, starts),
        highs=np.maximum.reduceat(values, starts),
    )


def _step_axis(drawn: Sequence[ThinnedSeries]) -> _Axis:
    first = min(float(item.steps.min()) for item in drawn)
    last = max(float(item.steps.max()) for item in drawn)
    if first == last:
        first -= 1
        last += 1
    ticks = [tick for tick in linear_ticks(first, last) if first <= tick <= last and tick.is_integer()]
    return _Axis(first, last, PLOT_AREA.left, PLOT_AREA.right, ticks)


def _value_axis(drawn: Sequence[ThinnedSeries], *, from_zero: bool) -> _Axis:
    low = min(float(item.lows.min()) for item in drawn)
    high = max(float(item.highs.max()) for item in drawn)
    if from_zero:
        low = min(low, 0)
    logarithmic = low > 0 and high > 50 * low
    ticks = logarithmic_ticks(low, high) if logarithmic else linear_ticks(low, high)
    return _Axis(ticks[0], ticks[-1], PLOT_AREA.bottom, PLOT_AREA.top, ticks, logarithmic)


def _line(thinned: ThinnedSeries, x_axis: _Axis, y_axis: _Axis) -> ChartLine:
    xs = x_axis.positions(thinned.steps)
    ys = y_axis.positions(thinned.means)

    band = ""
    if (thinned.lows < thinned.highs).any():
        # Along the lows, and back along the highs.
        outline = np.concatenate([thinned.lows, thinned.highs[::-1]])
        band = _svg_points(np.concatenate([xs, xs[::-1]]), y_axis.positions(outline))

    marks = []
    if len(xs) == 1 or (thinned.series.marked and len(xs) <= _MAX_MARKS):
        marks = list(zip(xs, ys, thinned.means, strict=True))
    return ChartLine(thinned.series.label, thinned.series.colour, _svg_points(xs, ys), band, marks)


def _svg_points(xs: np.ndarray, ys: np.ndarray) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in zip(xs, ys, strict=True))
