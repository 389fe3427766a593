"""Judges whether the candidate's loss curve is still the base's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.bench.gate.intervals import Estimate, advise_runs, estimate_difference, runs_needed
from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, UNCLEAR, Finding, Verdict
from paddle_trainers.bench.records.runs import MeasuredRun

MAX_STRETCHES = 10
# A loss that varies between runs varies by far more than its tolerance, which then holds back no false alarm.
_ERROR_RATE_FACTOR = 0.2


@dataclass(frozen=True)
class _Stretch:
    steps: np.ndarray
    gap: Estimate  # candidate minus base, as a fraction of the base's mean loss
    clearly_changed: bool

    def describe(self) -> str:
        first = self.steps[0]
        last = self.steps[-1]
        where = f"step {first:.0f}" if first == last else f"steps {first:.0f} to {last:.0f}"
        return f"{self.gap.value:+.2%} at {where}"


def judge_loss(
    base: Sequence[MeasuredRun], candidate: Sequence[MeasuredRun], *, tolerance: float, paired: bool, error_rate: float
) -> Finding:
    """Compare the curves in up to ten stretches. A gap in either direction counts, against the base's mean loss."""
    # Runs that agree on their measured steps can still differ in how many came before.
    num_steps = min(run.columns["loss"].size for run in (*base, *candidate))
    steps = base[0].columns["step"][-num_steps:]
    base_losses = np.array([run.columns["loss"][-num_steps:] for run in base])  # [run, step]
    candidate_losses = np.array([run.columns["loss"][-num_steps:] for run in candidate])

    if not np.isfinite(candidate_losses).all():
        return _diverged("candidate", REGRESSION if tolerance < math.inf else PASS, steps, candidate_losses)
    if not np.isfinite(base_losses).all():
        return _diverged("base", PASS, steps, base_losses)

    num_stretches = min(MAX_STRETCHES, num_steps)
    stretch_error_rate = error_rate * _ERROR_RATE_FACTOR / num_stretches
    scale = float(np.abs(base_losses).mean()) or 1.0
    stretches = []
    for indices in np.array_split(np.arange(num_steps), num_stretches):
        base_means = base_losses[:, indices].mean(axis=1) / scale
        candidate_means = candidate_losses[:, indices].mean(axis=1) / scale
        gap = estimate_difference(base_means, candidate_means, paired=paired)
        low, high = gap.bounds(stretch_error_rate)
        stretches.append(_Stretch(steps[indices], gap, clearly_changed=low > tolerance or high < -tolerance))

    worst = max(stretches, key=lambda stretch: (stretch.clearly_changed, abs(stretch.gap.value)))
    return _finding(worst, tolerance, stretch_error_rate)


def _diverged(side: str, status: Verdict, steps: np.ndarray, losses: np.ndarray) -> Finding:
    finite_in_every_run = np.isfinite(losses).all(axis=0)
    first_step = steps[~finite_in_every_run][0]
    return Finding("loss", status, f"The {side}'s loss is not finite at step {first_step:.0f}.")


def _finding(worst: _Stretch, tolerance: float, error_rate: float) -> Finding:
    if worst.gap.value == 0:
        return Finding("loss", PASS, "The curves are the same.")
    limit = f"limit {tolerance:.1%} either way" if tolerance < math.inf else "no limit"
    text = f"{worst.describe()}, {limit}."
    if worst.clearly_changed:
        return Finding("loss", REGRESSION, f"The curve changed: {text}")
    if abs(worst.gap.value) <= tolerance:
        return Finding("loss", PASS, f"Largest gap {text}")
    needed = runs_needed(worst.gap, math.copysign(tolerance, worst.gap.value), error_rate, assumed_spread=0)
    return Finding("loss", UNCLEAR, f"The curve may have changed: {text} {advise_runs(needed)}", runs_needed=needed)
