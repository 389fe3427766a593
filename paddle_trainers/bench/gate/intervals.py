"""Student's t intervals over runs, and the plan of looks that keeps a sequential test honest."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

ERROR_RATE = 0.05  # the chance that any interval of one comparison misses the truth, half of it on each side
MIN_RUNS = 3
MOST_RUNS_QUOTED = 1000


@dataclass(frozen=True)
class Estimate:
    """A value and its standard error, which is None when the runs are too few to show their spread."""

    value: float
    error: float | None
    degrees: float
    runs: int  # on the side that has fewer

    def bounds(self, error_rate: float) -> tuple[float, float]:
        if self.error is None:
            return -math.inf, math.inf
        reach = float(stdtrit(self.degrees, 1 - error_rate / 2)) * self.error
        return self.value - reach, self.value + reach


def mean(values: np.ndarray) -> Estimate:
    count = len(values)
    error = float(values.std(ddof=1)) / math.sqrt(count) if count > 1 else None
    return Estimate(float(values.mean()), error, count - 1, count)


def difference(base: np.ndarray, candidate: np.ndarray, *, paired: bool) -> Estimate:
    """Candidate minus base: by pairs when the runs took turns, which cancels drift; otherwise by Welch's method.

    A side with a single run is taken to vary as much as the other.
    """
    if paired:
        return mean(candidate - base)
    sides = mean(base), mean(candidate)
    value = sides[1].value - sides[0].value
    fewer, more = sorted(sides, key=lambda side: side.runs)
    if more.error is None:
        return Estimate(value, None, 0, 1)
    if fewer.error is None:
        return Estimate(value, more.error * math.sqrt(1 + more.runs), more.degrees, 1)
    variance = fewer.error**2 + more.error**2
    weights = fewer.error**4 / fewer.degrees + more.error**4 / more.degrees
    return Estimate(value, math.sqrt(variance), variance**2 / weights if weights else fewer.degrees, fewer.runs)


def plan_looks(max_runs: int) -> list[int]:
    """The run counts at which a sequential comparison is judged: 3, 5, 7, 10, 14, 20, 28, ..., `max_runs`.

    Each look gets an equal share of the error rate, so by the union bound all of them together keep to it.
    """
    looks = [MIN_RUNS]
    while looks[-1] < max_runs:
        looks.append(min(math.ceil(looks[-1] * 1.4), max_runs))
    return looks


def runs_needed(estimate: Estimate, threshold: float, error_rate: float, assumed_spread: float) -> int:
    """Runs a side that would put the interval on one side of `threshold` four times in five, if the estimate is right.

    `assumed_spread` stands in for one run's standard deviation where that is unknown.
    """
    known = estimate.error is not None
    spread = (estimate.error or 0) * math.sqrt(estimate.runs) if known else assumed_spread * math.sqrt(2)
    counts = np.arange(max(estimate.runs + 1, MIN_RUNS), max(MOST_RUNS_QUOTED, estimate.runs + 1) + 1)
    reach = (stdtrit(counts - 1, 1 - error_rate / 2) + ndtri(0.8)) * spread / np.sqrt(counts)
    enough = counts[reach < abs(estimate.value - threshold)]
    return int(enough[0] if enough.size else counts[-1])
