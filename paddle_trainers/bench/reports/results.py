"""A folder of results: the report, the summaries and the other tools' files; and reading such a folder again."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from paddle_trainers.bench.gate.verdict import Comparison
from paddle_trainers.bench.records.folders import find_groups
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.comparison_file import COMPARISON_NAME, comparison_content, read_comparison
from paddle_trainers.bench.reports.report import REPORT_NAME, render_report
from paddle_trainers.bench.reports.summaries import junit_summary, markdown_summary
from paddle_trainers.bench.reports.trackers import tracker_files
from paddle_trainers.errors import UserError
from paddle_trainers.storage import write_text, writing

_RESULTS = Path("bench-results")


def new_results_folder(chosen: Path | None, command: str) -> Path:
    """An empty folder. Results of an earlier command are never overwritten, or mixed into a new verdict."""
    if chosen is None:
        return _numbered_folder(f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}")
    with writing(chosen):
        chosen.mkdir(parents=True, exist_ok=True)
        if any(chosen.iterdir()):
            raise UserError(f"The output folder {chosen} is not empty. Choose a new one, or delete it first.")
    return chosen


def _numbered_folder(name: str) -> Path:
    """A program may ask for several within a second, also from threads."""
    folder = _RESULTS / name
    number = 1
    while True:
        with writing(folder):
            _RESULTS.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
        number += 1
        folder = _RESULTS / f"{name}-{number}"


def write_results(folder: Path, groups: Sequence[RunGroup], comparison: Comparison | None = None) -> Path:
    """Write every format and return the report's path. Of a comparison, the trackers get the candidate alone."""
    timed = [group for group in groups if group.runs]
    write_text(folder / REPORT_NAME, render_report(groups, comparison))
    write_text(folder / "summary.md", markdown_summary(groups, comparison))
    write_text(folder / "junit.xml", junit_summary(timed, comparison))
    if comparison:
        _write_ascii_json(folder / COMPARISON_NAME, comparison_content(folder, groups, comparison))

    tracked = timed[1:] if comparison else timed
    if tracked:
        for name, content in tracker_files(tracked, comparison.job if comparison else "").items():
            if content:
                _write_ascii_json(folder / name, content)
            else:  # github-action-benchmark fails on an empty list
                with writing(folder / name):
                    (folder / name).unlink(missing_ok=True)
    return folder / REPORT_NAME


def read_results(paths: Sequence[Path]) -> tuple[list[RunGroup], Comparison | None]:
    """What `bench report` draws: one stored comparison, or the runs under the paths, grouped by job."""
    if len(paths) == 1 and (paths[0] / COMPARISON_NAME).is_file():
        return read_comparison(paths[0])
    return find_groups(paths), None


def _write_ascii_json(path: Path, value: object) -> None:
    """ASCII, with its escapes, can spell any file name."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")
