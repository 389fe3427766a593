"""Where a noisy series really moved. Values are logarithms, and ruptures finds the change points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import ndtri, stdtrit

LEAST_NOISE = 0.001  # of any figure or ratio, however well its runs agree
# Every comparison may favour one side a little, such as the one in a fresh worktree. That adds up faster than noise.
_POSSIBLE_BIAS = 0.001
_QUANTILE = 0.995  # of an interval's upper end


@dataclass(frozen=True)
class Change:
    """A move between two places in a series."""

    start: int
    end: int
    size: float
    variance: float

    @property
    def low(self) -> float:
        return self.size - float(ndtri(_QUANTILE)) * math.sqrt(self.variance)

    @property
    def high(self) -> float:
        return 2 * self.size - self.low


def widening(degrees_of_freedom: float) -> float:
    """The factor by which a noise that was estimated from few values must be raised."""
    return float(stdtrit(max(degrees_of_freedom, 1), 0.975) / ndtri(0.975))


def total_of(sizes: Sequence[float], variances: Sequence[float], start: int, end: int) -> Change:
    """The product of the ratios from `start` up to `end`."""
    return Change(start, end, sum(sizes[start:end]), sum(variances[start:end]))


def changes_in_ratios(sizes: Sequence[float], variances: Sequence[float]) -> list[Change]:
    """The ratios, and stretches of ratios, that stand out from their noise. Ratio i leads from place i to i + 1.

    The product of many noisy ratios wanders like a random walk, in which a search finds changes that are not
    there. The ratios themselves are independent, so it is they that are searched.
    """
    measured = np.flatnonzero(variances)
    if not measured.size:
        return []
    scores = np.array(sizes)[measured] / np.sqrt(np.array(variances)[measured])
    threshold = _threshold(len(scores))
    changes = []
    for first, stop in _stretches(scores, penalty=threshold**2 / 2):  # a lone step takes two change points
        change = total_of(sizes, variances, int(measured[first]), int(measured[stop - 1]) + 1)
        bias = _POSSIBLE_BIAS * (stop - first)
        if abs(change.size) > threshold * math.sqrt(change.variance + bias**2):
            changes.append(change)
    return changes


def noise_of_levels(levels: np.ndarray, least: float) -> float:
    """From the differences of neighbours, by their median deviation, which neither a step nor a slope disturbs."""
    differences = np.diff(levels)
    deviation = float(np.median(np.abs(differences - np.median(differences))))
    noise = deviation / float(ndtri(0.75)) / math.sqrt(2)
    efficiency = 0.37  # of a median deviation, against a standard deviation
    return max(noise * widening(efficiency * len(differences)), least, LEAST_NOISE)


def changes_in_levels(levels: np.ndarray, noise: float) -> list[Change]:
    """The steps in figures that were each measured alone. One figure out of line is a busy machine, and no step."""
    if len(levels) < 3:
        return []
    medians = np.median(np.lib.stride_tricks.sliding_window_view(levels, 3), axis=1)
    steady = np.pad(medians, 1, mode="edge")
    stretches = _stretches(steady / noise, penalty=_threshold(len(levels)) ** 2)
    changes = []
    for (first, middle), (_, stop) in pairwise(stretches):
        size = float(steady[middle:stop].mean() - steady[first:middle].mean())
        variance = noise**2 * (1 / (middle - first) + 1 / (stop - middle))
        changes.append(Change(middle - 1, middle, size, variance))
    return changes


def surest_rise(changes: Sequence[Change]) -> Change | None:
    """The last changes taken together, as many as give the highest lower bound: the rise since the best place."""
    rises = []
    size = 0.0
    variance = 0.0
    for change in reversed(changes):
        size += change.size
        variance += change.variance
        rises.append(Change(change.start, changes[-1].end, size, variance))
    return max(rises, key=lambda rise: rise.low, default=None)


def _threshold(count: int) -> float:
    """In standard errors. The largest of `count` values of pure noise is about sqrt(2 log count)."""
    return math.sqrt(2 * math.log(count) + 4)


def _stretches(values: np.ndarray, penalty: float) -> list[tuple[int, int]]:
    """The least-squares split into stretches of one mean each, where a change point costs `penalty` (PELT)."""
    if len(values) < 2:
        return [(0, len(values))]
    import ruptures  # it loads scipy.stats, which other commands should not wait for

    ends = ruptures.KernelCPD(kernel="linear", min_size=1).fit_predict(values - values.mean(), pen=penalty)
    return list(pairwise([0, *map(int, ends)]))
