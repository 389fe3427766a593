"""From the steps of each run to one time per run, with the machine's stalls taken out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.bench.gate.intervals import estimate_difference
from paddle_trainers.bench.records.runs import MeasuredRun, shared_phases

STALL_FACTOR = 1.5
MAX_STALLED_FRACTION = 0.25  # of a run's steps
_STALL_ERROR_RATE = 0.1


@dataclass(frozen=True)
class PhaseTimes:
    """Mean seconds per step. Each side is an array of [run, phase]."""

    names: list[str]
    base: np.ndarray
    candidate: np.ndarray


def phase_times(base: Sequence[MeasuredRun], candidate: Sequence[MeasuredRun], *, paired: bool) -> PhaseTimes:
    """Stalls are kept when the candidate clearly has more of them, since they are then its own doing."""
    phases = shared_phases([*base, *candidate])
    names = list(base[0].phase_seconds(phases))
    base_steps = _step_times(base, phases)
    candidate_steps = _step_times(candidate, phases)

    raw = PhaseTimes(names, base_steps.mean(axis=2), candidate_steps.mean(axis=2))
    if len(base) < 2 or len(candidate) < 2:
        return raw
    steady = PhaseTimes(names, _without_stalls(base_steps).mean(axis=2), _without_stalls(candidate_steps).mean(axis=2))

    lost_by_base = np.log(raw.base.sum(axis=1) / steady.base.sum(axis=1))
    lost_by_candidate = np.log(raw.candidate.sum(axis=1) / steady.candidate.sum(axis=1))
    least_extra_loss, _ = estimate_difference(lost_by_base, lost_by_candidate, paired=paired).bounds(_STALL_ERROR_RATE)
    return raw if least_extra_loss > 0 else steady


def _step_times(runs: Sequence[MeasuredRun], phases: Sequence[str]) -> np.ndarray:
    """[run, phase, step]"""
    return np.array([list(run.phase_seconds(phases).values()) for run in runs])


def _without_stalls(times: np.ndarray) -> np.ndarray:
    """Replace, in [run, phase, step], each step that took far longer than the same step in the other runs.

    A step that is slow in every run, such as a long batch or a reader's refill, is real work and stays.
    """
    totals = times.sum(axis=1)  # [run, step]
    num_runs, num_steps = totals.shape
    median_run = np.argsort(totals, axis=0)[(num_runs - 1) // 2]  # [step]
    typical = times[median_run, :, np.arange(num_steps)].T  # [phase, step]

    slowdown = totals / typical.sum(axis=0)  # [run, step]
    usual_slowdown = np.median(slowdown, axis=1, keepdims=True)  # [run, 1]
    rank_from_worst = np.argsort(np.argsort(-slowdown, axis=1), axis=1)
    among_the_worst = rank_from_worst < math.ceil(MAX_STALLED_FRACTION * num_steps)
    stalled = among_the_worst & (slowdown > STALL_FACTOR * usual_slowdown)
    return np.where(stalled[:, None, :], usual_slowdown[:, :, None] * typical, times)
