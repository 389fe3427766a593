"""The gate with no clock: a job's counted work against a committed baseline."""

from pathlib import Path
from typing import Any

from paddle_trainers.bench.gate.comparable import differences, listed
from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, Comparison, Finding
from paddle_trainers.bench.records.runs import Run
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object

FORMAT_VERSION = 1
MEASURES = ("operator_calls", "matmul_flops", "unsized_matmul_calls", "bytes_allocated", "padded_tokens")


def counts_of(run: Run) -> dict[str, Any]:
    """What a baseline holds: totals over the job's steps, and nothing that depends on the machine or the time."""
    counts = run.record.get("counted_work")
    if not counts or not counts["steps"]:
        raise UserError(f"{run.source} holds no counted work. The job must train at least one step, with count_work.")
    return {
        "format_version": FORMAT_VERSION,
        "workload": {
            **run.record["workload"],
            "ranks": run.record["ranks"],
            "device": run.record["device"],
            "steps": counts["steps"],
        },
        "versions": {name: run.record["versions"][name] for name in ("paddle", "paddlenlp")},
        "totals": {name: counts[name] for name in MEASURES},
        "operators": counts["operators"],
    }


def read_baseline(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise UserError(f"There is no baseline {path}. Check the path, or add --accept to write the first one.")
    baseline = read_json_object(path)
    sound = (
        baseline.get("format_version") == FORMAT_VERSION
        and all(isinstance(baseline.get(key), dict) for key in ("workload", "versions", "totals", "operators"))
        and all(isinstance(baseline["totals"].get(name), int) for name in MEASURES)
        and all(isinstance(calls, int) for calls in baseline["operators"].values())
    )
    if not sound:
        raise UserError(f"{path} is not a baseline of counted work in format {FORMAT_VERSION}. Check the path.")
    return baseline


def compare_counts(old: dict[str, Any], new: dict[str, Any], tolerance: float) -> Comparison:
    """More work than the baseline is a regression. Less passes, with a reminder to lock the gain in."""
    if found := differences(old["workload"], new["workload"]):
        raise UserError(
            f"The baseline counted another workload: {listed(found)}. If the job was meant to change, add --accept."
        )
    steps = new["workload"]["steps"]
    findings = []
    for name in MEASURES:
        before, after = old["totals"][name], new["totals"][name]
        text = f"{after / steps:,.1f} per step, unchanged."
        if after != before:
            change = f" ({after / before - 1:+.2%})" if before else ""
            text = f"{before / steps:,.1f} -> {after / steps:,.1f} per step{change}."
        status = REGRESSION if after > before * (1 + tolerance) else PASS
        findings.append(Finding(name.replace("_", " "), status, text, after / before if before else None))

    notes = []
    names = sorted(old["operators"].keys() | new["operators"].keys())
    calls = {name: new["operators"].get(name, 0) - old["operators"].get(name, 0) for name in names}
    ranked = sorted(filter(calls.get, names), key=lambda name: -abs(calls[name]))
    if ranked:
        notes.append(f"Calls per step: {listed({name: f'{name} {calls[name] / steps:+g}' for name in ranked})}.")
    if old["totals"] != new["totals"]:
        if found := differences(old["versions"], new["versions"]):
            notes.append(f"Counts depend on the framework's version, which differs: {listed(found)}.")
        notes.append("If this change is meant, run the same command with --accept and commit the baseline.")
    return Comparison(findings, f"counted over {steps} steps", notes=notes)
