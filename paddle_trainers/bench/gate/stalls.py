"""From the steps of each run to one time per run, in which the steps that the machine held up count for little."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.bench.gate.intervals import estimate_difference
from paddle_trainers.bench.records.runs import MeasuredRun, shared_phases

# A step counts less beyond this many times its usual time. Each is tried only if the one before favours neither side:
# with the long stalls out of the way, a side's own short delays stand out.
_THRESHOLDS = (2.5, 1.5, 1.0)
_WEIGHT_EXPONENT = 3  # at twice the threshold, a step counts an eighth
_STALL_ERROR_RATE = 0.1


@dataclass(frozen=True)
class PhaseTimes:
    """Mean seconds per step. Each side is an array of [run, phase]."""

    names: list[str]
    base: np.ndarray
    candidate: np.ndarray


def phase_times(base: Sequence[MeasuredRun], candidate: Sequence[MeasuredRun], *, paired: bool) -> PhaseTimes:
    """Delays that one side clearly has more of count in full, since they are then its own doing."""
    phases = shared_phases([*base, *candidate])
    names = list(base[0].phase_seconds(phases))
    base_steps = _step_times(base, phases)
    candidate_steps = _step_times(candidate, phases)
    times = PhaseTimes(names, base_steps.mean(axis=2), candidate_steps.mean(axis=2))
    if len(base) < 2 or len(candidate) < 2:
        return times

    # One profile serves both sides, so that its error cancels in their ratio: the interval cannot see that error.
    usual = np.maximum(_usual_profile(base_steps), _usual_profile(candidate_steps))
    base_slowdown = _slowdown(base_steps, usual)
    candidate_slowdown = _slowdown(candidate_steps, usual)
    if paired:  # a load that held up one side's step has often slowed the other's too
        base_slowdown = np.maximum(base_slowdown, candidate_slowdown)
        candidate_slowdown = base_slowdown

    for threshold in _THRESHOLDS:
        base_means = _weighted_mean(base_steps, base_slowdown / threshold, usual)
        candidate_means = _weighted_mean(candidate_steps, candidate_slowdown / threshold, usual)
        steadier = PhaseTimes(names, base_means, candidate_means)
        if _favours_a_side(steadier, times, paired=paired):
            break
        times = steadier
    return times


def plain_ratio(base: Sequence[MeasuredRun], candidate: Sequence[MeasuredRun]) -> float:
    """The candidate's step time over the base's, with every step counted in full."""
    base_logs = np.log([run.measured("seconds").mean() for run in base])
    candidate_logs = np.log([run.measured("seconds").mean() for run in candidate])
    return float(np.exp(estimate_difference(base_logs, candidate_logs, paired=False).value))


def _step_times(runs: Sequence[MeasuredRun], phases: Sequence[str]) -> np.ndarray:
    """[run, phase, step]"""
    return np.array([list(run.phase_seconds(phases).values()) for run in runs])


def _usual_profile(steps: np.ndarray) -> np.ndarray:
    """[step]: how long each is beside the others. A step that is slow in every run, such as a long batch, is work."""
    return _lower_quartile(_relative_to_run(steps.sum(axis=1)), axis=0)


def _slowdown(steps: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """[run, step]: how many times its usual time each step took, at the speed of its own run."""
    return _relative_to_run(steps.sum(axis=1) / usual)


def _relative_to_run(values: np.ndarray) -> np.ndarray:
    """[run, step]. The weights must not see a whole run's luck, or the interval over the runs would be too narrow."""
    return values / _lower_quartile(values, axis=1)[:, None]


def _lower_quartile(values: np.ndarray, axis: int) -> np.ndarray:
    """Not the median, since a busy machine may hold up half of the steps. Of two values, Hazen's is the lower."""
    return np.quantile(values, 0.25, axis=axis, method="hazen")


def _weighted_mean(steps: np.ndarray, excess: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """[run, phase]. `excess` is [run, step], and a step counts less where that is above 1.

    The divisor is the weighted usual time, so that a run does not seem quick because its long steps count little.
    """
    weights = np.maximum(excess, 1) ** -_WEIGHT_EXPONENT
    weights /= weights.mean(axis=0)  # over all runs each step keeps its share, even one whose time always varies
    weighted_sum = (steps * weights[:, None, :]).sum(axis=2)
    return weighted_sum / (weights @ usual)[:, None] * usual.mean()


def _favours_a_side(steadier: PhaseTimes, times: PhaseTimes, *, paired: bool) -> bool:
    """Whether `steadier` clearly takes more off one side's `times` than off the other's."""
    off_base = np.log(times.base.sum(axis=1) / steadier.base.sum(axis=1))
    off_candidate = np.log(times.candidate.sum(axis=1) / steadier.candidate.sum(axis=1))
    low, high = estimate_difference(off_base, off_candidate, paired=paired).bounds(_STALL_ERROR_RATE)
    return low > 0 or high < 0
