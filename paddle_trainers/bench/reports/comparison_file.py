"""comparison.json: a verdict, and the files of the runs that it was reached from."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from paddle_trainers.bench.gate.verdict import Comparison, Finding
from paddle_trainers.bench.records.folders import find_runs
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object

COMPARISON_NAME = "comparison.json"
FORMAT_VERSION = 1


def comparison_content(folder: Path, groups: Sequence[RunGroup], comparison: Comparison) -> dict[str, object]:
    """Runs are named relative to `folder`, where the file will lie."""
    run_files = {}
    for group in groups:
        paths = [os.path.relpath(run.source, folder) for run in group.runs]
        run_files[group.label] = list(dict.fromkeys(paths))  # a log can hold several runs
    return {
        "format_version": FORMAT_VERSION,
        "verdict": comparison.verdict,
        **asdict(comparison),
        "runs": run_files,
        "warmup_steps": groups[0].runs[0].warmup_steps if groups else None,
    }


def read_comparison(folder: Path) -> tuple[list[RunGroup], Comparison]:
    path = folder / COMPARISON_NAME
    stored = read_json_object(path)
    try:
        if stored["format_version"] != FORMAT_VERSION:
            raise KeyError("format_version")
        comparison = Comparison(
            findings=[Finding(**finding) for finding in stored["findings"]],
            evidence=stored["evidence"],
            phases=stored["phases"],
            moved_phases=stored["moved_phases"],
            notes=stored["notes"],
            job=stored.get("job", ""),
            commits=stored.get("commits", {}),
            dirty=stored.get("dirty", {}),
            command=stored.get("command"),
        )
        run_files = {label: [folder / name for name in names] for label, names in stored["runs"].items()}
        warmup_steps = stored["warmup_steps"]
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a comparison in format {FORMAT_VERSION} ({error}). Compare again.") from error

    groups = []
    for label, files in run_files.items():
        runs = [run.with_warmup(warmup_steps) for file in files for run in find_runs(file)]
        groups.append(RunGroup(label, runs))
    return groups, comparison
