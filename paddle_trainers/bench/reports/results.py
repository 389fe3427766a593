"""A folder of results: the report, the summaries and the other tools' files; and reading such a folder again."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from paddle_trainers.bench.gate.verdict import Comparison, Finding
from paddle_trainers.bench.launch.sweep import label_of_folder
from paddle_trainers.bench.records.record import RECORD_NAME
from paddle_trainers.bench.records.runs import Group, Run, find_runs
from paddle_trainers.bench.reports import exports
from paddle_trainers.bench.reports.report import REPORT_NAME, render_report, run_group
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object, write_text

COMPARISON_NAME = "comparison.json"
FORMAT_VERSION = 1
_TRAINING_FILES = (RECORD_NAME, "metrics.jsonl", "all_results.json")


def write_results(folder: Path, groups: Sequence[Group], comparison: Comparison | None = None) -> Path:
    """Write every format and return the report's path. Of a comparison, the history tools get the candidate alone."""
    timed = [group for group in groups if group.runs]
    write_text(folder / REPORT_NAME, render_report(groups, comparison))
    write_text(folder / "summary.md", exports.markdown(timed, comparison))
    write_text(folder / "junit.xml", exports.junit(timed, comparison))
    if comparison:
        sources = {
            group.label: list(dict.fromkeys(os.path.relpath(run.source, folder) for run in group.runs))
            for group in groups
        }
        warmup_steps = groups[0].runs[0].warmup_steps if groups else None
        stored = {"verdict": comparison.verdict, **asdict(comparison), "runs": sources, "warmup_steps": warmup_steps}
        _write_json(folder / COMPARISON_NAME, {"format_version": FORMAT_VERSION, **stored})
    if tracked := timed[1:] if comparison else timed:
        _write_json(folder / "github-speed.json", exports.github_action_benchmark(tracked, exports.SPEED))
        _write_json(folder / "github-memory.json", exports.github_action_benchmark(tracked, exports.MEMORY))
        _write_json(folder / "bencher.json", exports.bencher(tracked))
        for place, group in enumerate(tracked, 1):
            _write_json(folder / ("tipc.json" if len(tracked) == 1 else f"tipc-{place}.json"), exports.tipc(group))
    return folder / REPORT_NAME


def _write_json(path: Path, value: object) -> None:
    """In ASCII, which can spell any file name."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_results(paths: Sequence[Path]) -> tuple[list[Group], Comparison | None]:
    """What `bench report` draws: one stored comparison, or the runs under the paths, grouped by job."""
    if len(paths) == 1 and (paths[0] / COMPARISON_NAME).is_file():
        return _read_comparison(paths[0])
    groups: list[Group] = []
    for path in paths:
        if any((path / name).is_file() for name in _TRAINING_FILES):
            found = {path: run_group(path)}
        else:
            found = _by_job(path, find_runs(path, skip_failed=True))
        for place, group in found.items():
            taken = any(group.label == other.label for other in groups)
            groups.append(Group(str(place), group.runs, group.folder) if taken else group)
    return groups, None


def _by_job(path: Path, runs: Sequence[Run]) -> dict[Path, Group]:
    jobs: dict[Path, list[Run]] = {}
    for run in runs:
        place = run.source.parent if path.is_dir() or run.source.name == RECORD_NAME else run.source
        jobs.setdefault(place.parent if re.fullmatch(r"run-\d+", place.name) else place, []).append(run)
    return {
        place: Group(label_of_folder(place.resolve().name), runs, place if len(runs) == 1 and place.is_dir() else None)
        for place, runs in jobs.items()
    }


def _read_comparison(folder: Path) -> tuple[list[Group], Comparison]:
    path = folder / COMPARISON_NAME
    stored = read_json_object(path)
    try:
        if stored["format_version"] != FORMAT_VERSION:
            raise KeyError("format_version")
        findings = [Finding(**finding) for finding in stored["findings"]]
        comparison = Comparison(findings, *(stored[key] for key in ("evidence", "phases", "moved_phases", "notes")))
        sources = {label: [folder / name for name in names] for label, names in stored["runs"].items()}
        warmup_steps = stored["warmup_steps"]
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a comparison in format {FORMAT_VERSION} ({error}). Compare again.") from error
    groups = [
        Group(label, [run.with_warmup(warmup_steps) for file in files for run in find_runs(file)])
        for label, files in sources.items()
    ]
    return groups, comparison
