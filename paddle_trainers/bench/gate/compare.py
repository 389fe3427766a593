"""Judges a candidate against a base: step time, peak memory and the loss curve. A run is the unit of evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from paddle_trainers.bench.gate.comparable import check_comparable
from paddle_trainers.bench.gate.intervals import ERROR_RATE
from paddle_trainers.bench.gate.job_name import job_name
from paddle_trainers.bench.gate.loss_curve import judge_loss
from paddle_trainers.bench.gate.ratio import judge_ratio
from paddle_trainers.bench.gate.stalls import phase_times, plain_ratio
from paddle_trainers.bench.gate.verdict import PASS, Comparison, Finding
from paddle_trainers.bench.records.measures import PEAK_MEMORY, STEP_TIME
from paddle_trainers.bench.records.runs import MeasuredRun


@dataclass(frozen=True)
class Rules:
    """Tolerances are fractions: 0.05 is 5%."""

    tolerance: float = 0.05
    memory_tolerance: float = 0.05
    loss_tolerance: float = 0.01
    allowed: tuple[str, ...] = ()  # keys of the workload or machine that may differ


def compare(
    base: Sequence[MeasuredRun], candidate: Sequence[MeasuredRun], rules: Rules, *, looks: int | None = None
) -> Comparison:
    """With `looks`, the runs took turns in pairs, and this is one of that many planned looks at them."""
    notes = check_comparable(base, candidate, rules.allowed)
    paired = looks is not None
    error_rate = ERROR_RATE / (looks or 1)

    times = phase_times(base, candidate, paired=paired)
    step_time = judge_ratio(
        STEP_TIME,
        times.base.sum(axis=1) * 1000,
        times.candidate.sum(axis=1) * 1000,
        unit="ms",
        tolerance=rules.tolerance,
        paired=paired,
        error_rate=error_rate,
    )
    phases = {
        name: [float(times.base[:, index].mean()), float(times.candidate[:, index].mean())]
        for index, name in enumerate(times.names)
    }
    moved = _moved_phases(phases, step_time)
    if moved:
        changes = ", ".join(f"{name} ({seconds * 1000:+.1f} ms)" for name, seconds in moved.items())
        step_time = replace(step_time, text=f"{step_time.text} Moved: {changes}.")
    findings = [step_time]
    if step_time.status == PASS:
        notes.extend(_doubts_about_a_pass(base, candidate, rules))

    base_memory = np.array([run.peak_memory_mb for run in base], dtype=float)
    candidate_memory = np.array([run.peak_memory_mb for run in candidate], dtype=float)
    if np.isfinite(base_memory).all() and np.isfinite(candidate_memory).all():
        memory = judge_ratio(
            PEAK_MEMORY,
            base_memory,
            candidate_memory,
            unit="MB",
            tolerance=rules.memory_tolerance,
            paired=paired,
            error_rate=error_rate,
        )
        findings.append(memory)
    else:
        notes.append("Peak memory was not judged: not every run reports it.")

    findings.append(judge_loss(base, candidate, tolerance=rules.loss_tolerance, paired=paired, error_rate=error_rate))
    evidence = _describe_evidence(base, candidate, looks)
    commits = {"base": base[0].commit, "candidate": candidate[0].commit}
    return Comparison(findings, evidence, phases, list(moved), notes, job_name(candidate[0]), commits)


def _doubts_about_a_pass(base: Sequence[MeasuredRun], candidate: Sequence[MeasuredRun], rules: Rules) -> list[str]:
    if len(base) == 1 or len(candidate) == 1:
        return ["One side has a single run, so a stall of the machine in it counts in full. Give each side three runs."]
    ratio = plain_ratio(base, candidate)
    if ratio > 1 + rules.tolerance:
        return [
            f"With every step counted in full, the step time's ratio is {ratio:.3f}. The long steps were taken for "
            "stalls of the machine. More runs would show whether they are the candidate's own."
        ]
    return []


def _moved_phases(phases: dict[str, list[float]], step_time: Finding) -> dict[str, float]:
    """When the step's time clearly changed, the change in seconds of the phases behind that, largest first.

    Those are the phase that moved most, and any other with at least a quarter of the whole change.
    """
    if step_time.low is None or step_time.high is None or step_time.low <= 1 <= step_time.high:
        return {}
    if len(phases) == 1:  # as in a log of PaddleNLP, where it is the whole step
        return {}
    direction = 1 if step_time.low > 1 else -1
    changes = {name: new - old for name, (old, new) in phases.items()}
    quarter = direction * sum(changes.values()) / 4

    largest, *others = sorted(changes, key=lambda name: direction * changes[name], reverse=True)
    large_enough = [name for name in others if direction * changes[name] >= quarter]
    return {name: changes[name] for name in (largest, *large_enough)}


def _describe_evidence(base: Sequence[MeasuredRun], candidate: Sequence[MeasuredRun], looks: int | None) -> str:
    runs = f"{len(base)} base and {len(candidate)} candidate runs"
    if looks is not None:
        runs = f"{len(base)} pairs of runs"
    evidence = f"{runs}, {base[0].num_measured_steps} steps each after warm-up; {1 - ERROR_RATE:.0%} intervals"
    if looks is not None and looks > 1:
        evidence += f" over {looks} planned looks"
    return evidence
