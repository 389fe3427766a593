"""Decides whether runs may be compared, and names what differs between them."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from paddle_trainers.bench.records.runs import Run
from paddle_trainers.errors import UserError

MIN_STEPS = 5
_MACHINE_KEYS = ("cpu", "cores", "gpu", "system")
_PLACE_KEYS = ("output_dir", "logging_dir", "run_name", "model_name_or_path", "dataset_name_or_path")
_MOST_NAMED = 8


def differences(old: Mapping[str, Any], new: Mapping[str, Any], skip: Collection[str] = ()) -> dict[str, str]:
    """`key: old -> new` for each value that differs. Nested keys are joined with dots.

    A top-level key that one side lacks is passed over, so that a version which records more can be compared.
    """
    found: dict[str, str] = {}
    for key in old:
        if key not in new or key in skip or old[key] == new[key]:
            continue
        if isinstance(old[key], Mapping) and isinstance(new[key], Mapping):
            absent = dict.fromkeys([*old[key], *new[key]])
            inner = differences({**absent, **old[key]}, {**absent, **new[key]})
            found |= {f"{key}.{name}": f"{key}.{text}" for name, text in inner.items()}
        else:
            found[key] = f"{key}: {_short(old[key])} -> {_short(new[key])}"
    return found


def listed(found: Mapping[str, str]) -> str:
    texts = list(found.values())
    return "; ".join(texts[:_MOST_NAMED]) + (f"; and {len(texts) - _MOST_NAMED} more" if texts[_MOST_NAMED:] else "")


def check_steps(run: Run) -> None:
    if (count := run.measured("step").size) < MIN_STEPS:
        raise UserError(
            f"{run.source} has too few steps: {count} after {run.warmup_steps} of warm-up, and at least {MIN_STEPS} "
            "are needed. Raise max_steps, set logging_steps=1, and check that the job did not resume a finished run."
        )


def check_comparable(base: Sequence[Run], candidate: Sequence[Run], allowed: Collection[str]) -> list[str]:
    """Refuse runs of different jobs or machines. Returns notes on the differences that do not stand in the way."""
    runs = [*base, *candidate]
    first = next((run for run in runs if run.record), runs[0])
    waived: dict[str, str] = {}
    for run in runs:
        check_steps(run)
        if run.record.get("counted_work"):
            raise UserError(f"{run.source} ran with count_work, which slows steps. Judge it with `bench count`.")
        found = differences(_identity(first), _identity(run))
        waived |= {key: text for key, text in found.items() if key in allowed or key.partition(".")[0] in allowed}
        if blocking := {key: text for key, text in found.items() if key not in waived}:
            raise UserError(
                f"{first.source} and {run.source} come from different workloads or machines: {listed(blocking)}. "
                f"Run both sides alike or, if that is the change under test, pass --allow {next(iter(blocking))}."
            )
        if not np.array_equal(run.measured("step"), first.measured("step")):
            raise UserError(
                f"{first.source} and {run.source} measured different steps: {_steps(first)} and {_steps(run)}. "
                "Run both to the end, with the same max_steps, logging_steps and warm-up."
            )
    if unused := sorted(key for key in allowed if not any(key in (name, name.partition(".")[0]) for name in waived)):
        return [f"--allow {', '.join(unused)} was not needed.", *_notes(base[0], candidate[0], waived)]
    return _notes(base[0], candidate[0], waived)


def _notes(base: Run, candidate: Run, waived: Mapping[str, str]) -> list[str]:
    notes = [f"Allowed to differ: {listed(waived)}."] if waived else []
    if not (base.record and candidate.record):
        return [*notes, "A log names no machine or workload, so only the steps and rows were checked to match."]
    for title, key in (("Settings", "config"), ("Versions", "versions")):
        if found := differences(base.record[key], candidate.record[key], skip=(*_PLACE_KEYS, *waived)):
            notes.append(f"{title} that differ: {listed(found)}.")
    return notes


def _identity(run: Run) -> dict[str, Any]:
    """Everything known of a run that must match."""
    identity = {"avg_samples": round(float(run.measured("rows").mean()), 2)}
    if not run.record:
        return identity
    machine = {key: run.record["machine"].get(key) for key in _MACHINE_KEYS}
    process = {key: run.record.get(key) for key in ("device", "ranks", "threads")}
    return {**run.record["workload"], **identity, **process, "machine": machine}


def _steps(run: Run) -> str:
    steps = run.measured("step")
    return f"{steps.size} from {steps[0]:.0f} to {steps[-1]:.0f}"


def _short(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."
