"""Decides whether runs may be compared."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from paddle_trainers.bench.gate.differences import differences, join_differences
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.bench.settings import telling_settings
from paddle_trainers.errors import UserError

MIN_STEPS = 5
MACHINE_KEYS = ("cpu", "cores", "gpu", "system")


def check_enough_steps(run: MeasuredRun) -> None:
    if run.num_measured_steps < MIN_STEPS:
        raise UserError(
            f"{run.source} has too few steps: {run.num_measured_steps} after {run.warmup_steps} of warm-up, and at "
            f"least {MIN_STEPS} are needed. Raise max_steps, set logging_steps=1, and check that the job did not "
            "resume a finished run."
        )


def check_timed(run: MeasuredRun) -> None:
    """Refuse a run whose times cannot be judged."""
    check_enough_steps(run)
    if run.record and run.record.get("counted_work"):
        raise UserError(
            f"{run.source} ran with count_work, which slows steps. Time a run without it, or use `bench count`."
        )


def check_comparable(
    base: Sequence[MeasuredRun], candidate: Sequence[MeasuredRun], allowed: Collection[str]
) -> list[str]:
    """Refuse runs of different jobs or machines. Returns notes on the differences that do not stand in the way."""
    runs = [*base, *candidate]
    # A record says more of a run than a log does.
    reference = next((run for run in runs if run.record), runs[0])
    waived: dict[str, str] = {}
    for run in runs:
        check_timed(run)
        waived.update(_check_same_workload(reference, run, allowed))
        _check_same_steps(reference, run)
    return _waiver_notes(allowed, waived) + _setting_notes(base[0], candidate[0], waived)


def _check_same_workload(reference: MeasuredRun, run: MeasuredRun, allowed: Collection[str]) -> dict[str, str]:
    """Returns the differences, if all of them are allowed."""
    found = differences(_identity(reference), _identity(run))
    blocking = [key for key in found if not any(_covers(name, key) for name in allowed)]
    if blocking:
        listed = join_differences(found[key] for key in blocking)
        flags = " ".join(f"--allow {key}" for key in blocking)
        raise UserError(
            f"{reference.source} and {run.source} come from different workloads or machines: {listed}. "
            f"Run both sides alike or, if that is the change under test, pass {flags}."
        )
    return found


def _check_same_steps(reference: MeasuredRun, run: MeasuredRun) -> None:
    if not np.array_equal(run.measured("step"), reference.measured("step")):
        raise UserError(
            f"{reference.source} and {run.source} measured different steps: {_describe_steps(reference)} and "
            f"{_describe_steps(run)}. Run both to the end, with the same max_steps, logging_steps and warm-up."
        )


def _covers(allowed_name: str, key: str) -> bool:
    """`--allow machine` covers `machine` and `machine.cpu`."""
    return allowed_name in (key, key.partition(".")[0])


def _waiver_notes(allowed: Collection[str], waived: Mapping[str, str]) -> list[str]:
    notes = []
    unused = sorted(name for name in allowed if not any(_covers(name, key) for key in waived))
    if unused:
        notes.append(f"--allow {', '.join(unused)} was not needed.")
    if waived:
        notes.append(f"Allowed to differ: {join_differences(waived.values())}.")
    return notes


def _setting_notes(base: MeasuredRun, candidate: MeasuredRun, waived: Collection[str]) -> list[str]:
    if base.record is None or candidate.record is None:
        return ["A log names no machine or workload, so only the steps and rows were checked to match."]
    base_settings = telling_settings(base.record["config"])
    settings = differences(base_settings, telling_settings(candidate.record["config"]), waived)
    versions = differences(base.record["versions"], candidate.record["versions"], waived)
    if "paddle" in versions:
        versions.pop("paddle_commit", None)

    notes = []
    if settings:
        notes.append(f"Settings that differ: {join_differences(settings.values())}.")
    if versions:
        notes.append(f"Versions that differ: {join_differences(versions.values())}.")
    return notes


def _identity(run: MeasuredRun) -> dict[str, object]:
    """Everything known of a run that must match."""
    avg_samples = round(float(run.measured("rows").mean()), 2)
    record = run.record
    if record is None:
        return {"avg_samples": avg_samples}
    return {
        **record["workload"],
        "avg_samples": avg_samples,
        "device": record.get("device"),
        "ranks": record["ranks"],
        "threads": record.get("threads"),
        "machine": {key: record["machine"].get(key) for key in MACHINE_KEYS},
    }


def _describe_steps(run: MeasuredRun) -> str:
    steps = run.measured("step")
    return f"{steps.size} from {steps[0]:.0f} to {steps[-1]:.0f}"
