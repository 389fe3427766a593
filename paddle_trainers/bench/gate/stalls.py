"""From the steps of each run to one time per run, with the machine's stalls taken out."""

import math
from collections.abc import Sequence

import numpy as np

from paddle_trainers.bench.gate.intervals import difference
from paddle_trainers.bench.records.runs import Run

STALL_FACTOR = 1.5
MOST_STALLS = 0.25  # the share of a run's steps that may be treated as stalls


def phase_times(base: Sequence[Run], candidate: Sequence[Run], *, paired: bool) -> tuple[list[str], list[np.ndarray]]:
    """The phases' names and, for each side, the mean seconds per step as an array of [run, phase].

    Stalls are kept when the candidate clearly has more of them, since they are then its own doing.
    """
    detailed = all(run.record for run in (*base, *candidate))
    names = list(base[0].phases(detailed=detailed))
    sides = [np.array([list(run.phases(detailed=detailed).values()) for run in runs]) for runs in (base, candidate)]
    raw = [side.mean(axis=2) for side in sides]
    if min(len(base), len(candidate)) < 2:
        return names, raw
    steady = [_without_stalls(side).mean(axis=2) for side in sides]
    lost = [np.log(whole.sum(axis=1) / part.sum(axis=1)) for whole, part in zip(raw, steady, strict=True)]
    candidate_stalls_more = difference(lost[0], lost[1], paired=paired).bounds(0.1)[0] > 0
    return names, raw if candidate_stalls_more else steady


def _without_stalls(times: np.ndarray) -> np.ndarray:
    """Replace, in [run, phase, step], each step that took far longer than the same step in the other runs.

    A step that is slow in every run, such as a long batch or a reader's refill, is real work and stays.
    """
    totals = times.sum(axis=1)
    runs, steps = totals.shape
    typical_run = np.argsort(totals, axis=0)[(runs - 1) // 2]
    typical = times[typical_run, :, np.arange(steps)].T
    excess = totals / typical.sum(axis=0)
    level = np.median(excess, axis=1, keepdims=True)
    worst_first = np.argsort(np.argsort(-excess, axis=1), axis=1)
    stalled = (excess > STALL_FACTOR * level) & (worst_first < math.ceil(MOST_STALLS * steps))
    return np.where(stalled[:, None, :], level[:, :, None] * typical, times)
