"""One measure of one series: its curve, its change points, and whether it has drifted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from paddle_trainers.bench.history.chain import Chain, Link, base_node, candidate_node
from paddle_trainers.bench.history.changes import (
    Change,
    changes_in_levels,
    changes_in_ratios,
    noise_of_levels,
    surest_rise,
    total_of,
)
from paddle_trainers.bench.history.entries import FIGURE_OF, Result

MIN_RAW_RESULTS = 5  # fewer do not show how much a machine varies from day to day


@dataclass(frozen=True)
class Point:
    number: int  # of its result in the series, from 1; 0 for the first base
    commit: str | None
    level: float  # the logarithm of its cost over the first point's


@dataclass(frozen=True)
class Move:
    start: Point
    end: Point
    change: Change


@dataclass(frozen=True)
class Trend:
    measure: str
    tolerance: float
    latest: Result  # the result that is judged
    line: list[Point]  # the points that lead to it
    aside: list[Point] = field(default_factory=list)  # the others, such as pull requests that were not merged
    changes: list[Move] = field(default_factory=list)
    accepted: Point | None = None
    total: Move | None = None  # from the accepted point, or the first, with all the noise between
    rise: Move | None = None  # from the best point since then, by the changes that stand out from the noise
    gaps: int = 0  # stretches of commits in `total` that nothing compared

    @property
    def drifted(self) -> bool:
        return self.rise is not None and self.rise.change.low > math.log1p(self.tolerance)

    @property
    def is_unclear(self) -> bool:
        """Whether the total is beyond the limit, but may be noise."""
        return not self.drifted and self.total is not None and self.total.change.size > math.log1p(self.tolerance)


def trend_of_ratios(results: Sequence[Result], measure: str, tolerance: float, accepted: Result | None) -> Trend | None:
    """Of comparisons. Their raw figures play no part, so the machine may change at any time."""
    numbered = {number: result for number, result in enumerate(results, 1) if measure in result.ratios}
    if not numbered:
        return None
    chain = Chain(list(numbered.values()), measure)
    points = _chain_points(chain, numbered)
    tip = candidate_node(chain.latest)

    steps = chain.line_to(tip)
    line = _points_along(steps, points)
    changes = changes_in_ratios(*_columns(steps))
    if len(steps) == 1 and len(chain.links) >= MIN_RAW_RESULTS and len({link.base for link in chain.links}) == 1:
        # Against one fixed base, such as a release, each ratio is a level.
        line = [points[link.candidate] for link in chain.links]
        least_noise = math.sqrt(np.median([link.variance for link in chain.links]))
        levels = np.array([point.level for point in line])
        changes = changes_in_levels(levels, noise_of_levels(levels, least_noise))
    on_line = set(line)

    start = candidate_node(accepted) if accepted and measure in accepted.ratios else chain.root
    path = chain.surest_path(start, tip)
    judged = _points_along(path, points)
    rise = surest_rise(changes_in_ratios(*_columns(path)))
    return Trend(
        measure,
        tolerance,
        chain.latest,
        line,
        aside=[point for point in points.values() if point not in on_line],
        changes=[_move(change, line) for change in changes],
        accepted=points[start] if start != chain.root else None,
        total=_move(total_of(*_columns(path), 0, len(path)), judged) if path else None,
        rise=_move(rise, judged) if rise else None,
        gaps=sum(link.gap for link in path),
    )


def trend_of_figures(
    results: Sequence[Result], measure: str, tolerance: float, accepted: Result | None
) -> Trend | None:
    """Of runs with no base. Only those with the latest one's machine and workload can be compared with it."""
    name = FIGURE_OF[measure]
    latest = results[-1]
    if name not in latest.candidate.figures:
        return None
    numbered = {
        number: result
        for number, result in enumerate(results, 1)
        if result.setup == latest.setup and name in result.candidate.figures
    }
    figures = [result.candidate.figures[name] for result in numbered.values()]
    levels = np.log([figure.value / figures[0].value for figure in figures])
    line = [
        Point(number, result.candidate.commit, float(level))
        for (number, result), level in zip(numbered.items(), levels, strict=True)
    ]
    if len(line) < MIN_RAW_RESULTS:
        return Trend(measure, tolerance, latest, line)

    noise = noise_of_levels(levels, least=float(np.median([figure.standard_error or 0 for figure in figures])))
    start = next((index for index, result in enumerate(numbered.values()) if result is accepted), 0)
    judged = line[start:]
    total = Change(0, len(judged) - 1, float(levels[-1] - levels[start]), 2 * noise**2)
    rise = surest_rise(changes_in_levels(levels[start:], noise))
    return Trend(
        measure,
        tolerance,
        latest,
        line,
        changes=[_move(change, line) for change in changes_in_levels(levels, noise)],
        accepted=line[start] if start else None,
        total=_move(total, judged) if len(judged) > 1 else None,
        rise=_move(rise, judged) if rise else None,
    )


def _chain_points(chain: Chain, numbered: dict[int, Result]) -> dict[str, Point]:
    """By node. A base that was never a candidate stands just before its first result."""
    levels = chain.levels()
    points: dict[str, Point] = {}
    for number, result in numbered.items():
        node = candidate_node(result)
        points.setdefault(node, Point(number, result.candidate.commit, levels[node]))
    for number, result in numbered.items():
        node = base_node(result)
        points.setdefault(node, Point(0 if node == chain.root else number - 1, node or None, levels[node]))
    return points


def _points_along(links: Sequence[Link], points: dict[str, Point]) -> list[Point]:
    nodes = [link.base for link in links[:1]] + [link.candidate for link in links]
    return [points[node] for node in nodes]


def _columns(links: Sequence[Link]) -> tuple[list[float], list[float]]:
    return [link.size for link in links], [link.variance for link in links]


def _move(change: Change, points: Sequence[Point]) -> Move:
    return Move(points[change.start], points[change.end], change)
