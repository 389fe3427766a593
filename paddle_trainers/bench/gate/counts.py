"""The gate with no clock: a job's counted work against a committed baseline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, TypedDict, cast

from paddle_trainers.bench.gate.differences import differences, join_differences
from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, Comparison, Finding, Verdict
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.bench.records.schema import CountedWork, RecordHeader
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object

FORMAT_VERSION = 1
MEASURES: Final = ("operator_calls", "matmul_flops", "unsized_matmul_calls", "bytes_allocated", "padded_tokens")


class WorkBaseline(TypedDict):
    """The content of a baseline file: totals over a job's steps, and nothing that depends on the machine or time."""

    format_version: int
    workload: dict[str, object]  # the record's, with `ranks`, `device` and the number of `steps`
    versions: dict[str, str | None]
    totals: dict[str, int]  # of each of MEASURES
    operators: dict[str, int]  # calls, by the operator's name


def require_counts(run: MeasuredRun) -> tuple[RecordHeader, CountedWork]:
    record = run.record
    counts = record.get("counted_work") if record else None
    if not record or not counts or not counts["steps"]:
        raise UserError(
            f"{run.source} holds no counted work. The job must train at least one step, with a trainer of "
            "paddle_trainers. Time any other job with `bench ab`."
        )
    return record, counts


def baseline_of(run: MeasuredRun) -> WorkBaseline:
    record, counts = require_counts(run)
    return WorkBaseline(
        format_version=FORMAT_VERSION,
        workload={**record["workload"], "ranks": record["ranks"], "device": record["device"], "steps": counts["steps"]},
        versions={"paddle": record["versions"]["paddle"], "paddlenlp": record["versions"]["paddlenlp"]},
        totals={name: counts[name] for name in MEASURES},
        operators=counts["operators"],
    )


def read_baseline(path: Path) -> WorkBaseline:
    if not path.exists():
        raise UserError(f"There is no baseline {path}. Check the path, or add --accept to write the first one.")
    stored = read_json_object(path)
    if not _is_baseline(stored):
        raise UserError(f"{path} is not a baseline of counted work in format {FORMAT_VERSION}. Check the path.")
    return cast(WorkBaseline, stored)


def compare_counts(old: WorkBaseline, new: WorkBaseline, tolerance: float) -> Comparison:
    """More work than the baseline is a regression. Less passes, with a reminder to lock the gain in."""
    workload_changes = differences(old["workload"], new["workload"])
    if workload_changes:
        raise UserError(
            f"The baseline counted another workload: {join_differences(workload_changes.values())}. "
            "If the job was meant to change, add --accept."
        )
    steps = cast(int, new["workload"]["steps"])
    findings = [_judge_total(name, old["totals"][name], new["totals"][name], steps, tolerance) for name in MEASURES]

    notes = []
    call_changes = _describe_call_changes(old["operators"], new["operators"], steps)
    if call_changes:
        notes.append(f"Calls per step: {join_differences(call_changes)}.")
    if old["totals"] != new["totals"]:
        version_changes = differences(old["versions"], new["versions"])
        if version_changes:
            listed = join_differences(version_changes.values())
            notes.append(f"Counts depend on the framework's version, which differs: {listed}.")
        notes.append("If this change is meant, run the same command with --accept and commit the baseline.")
    return Comparison(findings, f"counted over {steps} steps", notes=notes)


def _is_baseline(stored: dict[str, Any]) -> bool:
    return (
        stored.get("format_version") == FORMAT_VERSION
        and all(isinstance(stored.get(key), dict) for key in ("workload", "versions", "totals", "operators"))
        and all(isinstance(stored["totals"].get(name), int) for name in MEASURES)
        and all(isinstance(calls, int) for calls in stored["operators"].values())
    )


def _judge_total(name: str, before: int, after: int, steps: int, tolerance: float) -> Finding:
    status: Verdict = REGRESSION if after > before * (1 + tolerance) else PASS
    ratio = after / before if before else None
    if after == before:
        text = f"{after / steps:,.1f} per step, unchanged."
    else:
        percentage = "" if ratio is None else f" ({ratio - 1:+.2%})"
        text = f"{before / steps:,.1f} -> {after / steps:,.1f} per step{percentage}."
    return Finding(name.replace("_", " "), status, text, ratio)


def _describe_call_changes(old: Mapping[str, int], new: Mapping[str, int], steps: int) -> list[str]:
    """The operators that are called more or less often, largest change first."""
    changes = {name: new.get(name, 0) - old.get(name, 0) for name in old.keys() | new.keys()}
    ranked = sorted(changes, key=lambda name: (-abs(changes[name]), name))
    return [f"{name} {changes[name] / steps:+g}" for name in ranked if changes[name] != 0]
