"""Judges a candidate against a base: step time, peak memory and the loss curve. A run is the unit of evidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.gate.comparable import check_comparable
from paddle_trainers.bench.gate.intervals import ERROR_RATE, MOST_RUNS_QUOTED, difference, runs_needed
from paddle_trainers.bench.gate.stalls import phase_times
from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, UNCLEAR, Comparison, Finding
from paddle_trainers.bench.records.runs import Run

ASSUMED_SPREAD = 0.03  # between runs; used only to say how many runs to make when each side has one
LOSS_PARTS = 10
# A loss that varies between runs varies by far more than its tolerance, which then holds back no false alarm.
_LOSS_ERROR_SHARE = 0.2
_LARGEST_LOG = 50.0


@dataclass(frozen=True)
class Rules:
    """Tolerances are fractions: 0.05 is 5%."""

    tolerance: float = 0.05
    memory_tolerance: float = 0.05
    loss_tolerance: float = 0.01
    allowed: tuple[str, ...] = ()  # keys of the workload or machine that may differ


def compare(base: Sequence[Run], candidate: Sequence[Run], rules: Rules, *, looks: int | None = None) -> Comparison:
    """With `looks`, the runs took turns in pairs, and this is one of that many planned looks at them."""
    notes = check_comparable(base, candidate, rules.allowed)
    test = _Test(paired=looks is not None, error_rate=ERROR_RATE / (looks or 1))

    names, (old, new) = phase_times(base, candidate, paired=test.paired)
    speed = test.ratio("step time", old.sum(axis=1) * 1000, new.sum(axis=1) * 1000, "ms", rules.tolerance)
    phases = {name: [float(old[:, at].mean()), float(new[:, at].mean())] for at, name in enumerate(names)}
    moved = _moved_phases(phases, speed)
    if moved:
        changes = [f"{name} ({(phases[name][1] - phases[name][0]) * 1000:+.1f} ms)" for name in moved]
        speed = replace(speed, text=f"{speed.text} Moved: {', '.join(changes)}.")

    findings = [speed]
    memory = [np.array([run.peak_memory_mb for run in side], dtype=float) for side in (base, candidate)]
    if all(np.isfinite(side).all() for side in memory):
        findings.append(test.ratio("peak memory", memory[0], memory[1], "MB", rules.memory_tolerance))
    else:
        notes.append("Peak memory was not judged: not every run reports it.")
    findings.append(test.loss(base, candidate, rules.loss_tolerance))

    runs = f"{len(base)} alternating pairs" if test.paired else f"{len(base)} base and {len(candidate)} candidate runs"
    evidence = f"{runs}, {base[0].measured('step').size} steps each after warm-up; {1 - ERROR_RATE:.0%} intervals"
    return Comparison(
        findings, evidence + (f" over {looks} planned looks" if looks and looks > 1 else ""), phases, moved, notes
    )


def _moved_phases(phases: dict[str, list[float]], speed: Finding) -> list[str]:
    """When the step's time clearly changed, the phases with at least a quarter of that change, largest first."""
    if speed.low is None or speed.high is None or speed.low <= 1 <= speed.high:
        return []
    direction = 1 if speed.low > 1 else -1
    changes = {name: direction * (new - old) for name, (old, new) in phases.items()}
    ranked = sorted(changes, key=changes.__getitem__, reverse=True)
    return [ranked[0], *(name for name in ranked[1:] if changes[name] >= sum(changes.values()) / 4)]


@dataclass(frozen=True)
class _Test:
    paired: bool
    error_rate: float

    def ratio(self, name: str, base: np.ndarray, candidate: np.ndarray, unit: str, tolerance: float) -> Finding:
        """A pass needs the whole interval within the tolerance, and a regression the whole interval beyond it."""
        estimate = difference(np.log(base), np.log(candidate), paired=self.paired)
        low, high = estimate.bounds(self.error_rate)
        limit = math.log1p(tolerance)
        status = REGRESSION if low > limit else PASS if high <= limit else UNCLEAR
        ratio, old = math.exp(estimate.value), math.exp(np.log(base).mean())
        text = f"{format_number(old)} -> {format_number(old * ratio)} {unit}, ratio {ratio:.3f}"
        finding = Finding(name, status, "", ratio, tolerance=tolerance if tolerance < math.inf else None)
        if estimate.error is None:
            text += " (one run a side gives no interval)"
        else:
            low, high = math.exp(low), math.exp(min(high, _LARGEST_LOG))
            finding = replace(finding, low=low, high=high)
            text += f" ({low:.3f} to {high:.3f})"
        text += f", limit {1 + tolerance:.3f}."
        if status != UNCLEAR:
            return replace(finding, text=text)
        needed = runs_needed(estimate, limit, self.error_rate, ASSUMED_SPREAD)
        # While "no change" is still in the interval, a ratio that happens to lie near the limit says little.
        if_unchanged = runs_needed(replace(estimate, value=0), limit, self.error_rate, ASSUMED_SPREAD)
        if estimate.bounds(self.error_rate)[0] <= 0 and if_unchanged < needed:
            advice = f" It would take about {if_unchanged} runs a side to tell if nothing changed, else more."
            return replace(finding, text=text + advice, runs_needed=if_unchanged)
        return replace(finding, text=text + _advice(needed), runs_needed=needed)

    def loss(self, base: Sequence[Run], candidate: Sequence[Run], tolerance: float) -> Finding:
        """Compare the curves in up to ten stretches. A gap in either direction counts, against the base's mean loss."""
        # Runs that agree on their measured steps can still differ in how many came before.
        count = min(run.columns["loss"].size for run in (*base, *candidate))
        old, new = (np.array([run.columns["loss"][-count:] for run in side]) for side in (base, candidate))
        steps = base[0].columns["step"][-count:]
        for side, losses in (("candidate", new), ("base", old)):
            if (broken := ~np.isfinite(losses).all(axis=0)).any():
                status = REGRESSION if side == "candidate" and tolerance < math.inf else PASS
                return Finding("loss", status, f"The {side}'s loss is not finite at step {steps[broken][0]:.0f}.")
        parts = np.array_split(np.arange(count), min(LOSS_PARTS, count))
        scale = float(np.abs(old).mean()) or 1.0
        gaps = [difference(old[:, at].mean(1) / scale, new[:, at].mean(1) / scale, paired=self.paired) for at in parts]
        error_rate = self.error_rate * _LOSS_ERROR_SHARE / len(parts)
        proven = [max(low, -high) > tolerance for low, high in (gap.bounds(error_rate) for gap in gaps)]
        worst = max(range(len(parts)), key=lambda at: (proven[at], abs(gaps[at].value)))
        gap, (first, last) = gaps[worst], steps[parts[worst][[0, -1]]]
        if gap.value == 0:
            return Finding("loss", PASS, "The curves are the same.")
        where = f"step {first:.0f}" if first == last else f"steps {first:.0f} to {last:.0f}"
        text = f"{gap.value:+.2%} at {where}, limit {tolerance:.1%} either way."
        if proven[worst]:
            return Finding("loss", REGRESSION, f"The curve changed: {text}")
        if abs(gap.value) <= tolerance:
            return Finding("loss", PASS, f"Largest gap {text}")
        needed = runs_needed(gap, math.copysign(tolerance, gap.value), error_rate, 0)
        return Finding("loss", UNCLEAR, f"The curve may have changed: {text}{_advice(needed)}", runs_needed=needed)


def _advice(needed: int) -> str:
    if needed >= MOST_RUNS_QUOTED:
        return f" It would take over {MOST_RUNS_QUOTED} runs a side: the change is too near the limit for this noise."
    return f" It would take about {needed} runs a side to tell."
