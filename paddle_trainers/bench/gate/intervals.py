"""Student's t intervals over runs, and how many runs a verdict would take."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit  # the quantiles of the normal and of t; scipy.stats is slow to import

ERROR_RATE = 0.05  # the chance that any interval of one comparison misses the truth, half of it on each side
MIN_RUNS = 3
_MAX_RUNS_QUOTED = 1000
_POWER = 0.8


@dataclass(frozen=True)
class Estimate:
    value: float
    standard_error: float | None  # None when the runs are too few to show their spread
    degrees_of_freedom: float
    runs: int  # on the side that has fewer

    def bounds(self, error_rate: float) -> tuple[float, float]:
        if self.standard_error is None:
            return -math.inf, math.inf
        half_width = float(stdtrit(self.degrees_of_freedom, 1 - error_rate / 2)) * self.standard_error
        return self.value - half_width, self.value + half_width


def estimate_mean(values: np.ndarray) -> Estimate:
    count = len(values)
    standard_error = float(values.std(ddof=1)) / math.sqrt(count) if count > 1 else None
    return Estimate(float(values.mean()), standard_error, degrees_of_freedom=count - 1, runs=count)


def estimate_difference(base: np.ndarray, candidate: np.ndarray, *, paired: bool) -> Estimate:
    """Candidate minus base: by pairs when the runs took turns, which cancels drift; otherwise by Welch's method.

    A side with a single run is taken to vary as much as the other.
    """
    if paired:
        return estimate_mean(candidate - base)
    base_mean = estimate_mean(base)
    candidate_mean = estimate_mean(candidate)
    value = candidate_mean.value - base_mean.value

    fewer, more = sorted([base_mean, candidate_mean], key=lambda side: side.runs)
    if more.standard_error is None:
        return Estimate(value, None, degrees_of_freedom=0, runs=1)
    if fewer.standard_error is None:
        return Estimate(value, more.standard_error * math.sqrt(1 + more.runs), more.degrees_of_freedom, runs=1)

    variance = fewer.standard_error**2 + more.standard_error**2
    weights = fewer.standard_error**4 / fewer.degrees_of_freedom + more.standard_error**4 / more.degrees_of_freedom
    degrees_of_freedom = variance**2 / weights if weights else fewer.degrees_of_freedom
    return Estimate(value, math.sqrt(variance), degrees_of_freedom, fewer.runs)


def runs_needed(estimate: Estimate, threshold: float, error_rate: float, assumed_spread: float) -> int:
    """Runs a side that would put the interval on one side of `threshold` four times in five, if the estimate is right.

    `assumed_spread` stands in for one run's standard deviation where that is unknown.
    """
    if estimate.standard_error is None:
        spread = assumed_spread * math.sqrt(2)
    else:
        spread = estimate.standard_error * math.sqrt(estimate.runs)

    fewest = max(estimate.runs + 1, MIN_RUNS)
    most = max(estimate.runs + 1, _MAX_RUNS_QUOTED)
    counts = np.arange(fewest, most + 1)
    detectable = (stdtrit(counts - 1, 1 - error_rate / 2) + ndtri(_POWER)) * spread / np.sqrt(counts)
    enough = counts[detectable < abs(estimate.value - threshold)]
    return int(enough[0]) if enough.size else most


def advise_runs(needed: int) -> str:
    if needed >= _MAX_RUNS_QUOTED:
        return f"It would take over {_MAX_RUNS_QUOTED} runs a side: the change is too near the limit for this noise."
    return f"It would take about {needed} runs a side to tell."
