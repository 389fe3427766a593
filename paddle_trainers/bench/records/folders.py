"""How runs are laid out in folders, and finding them there again.

results/01_ranks=1/run-01/benchmark.json    a variant of a sweep
results/base/run-01/job.log                 a side of a comparison
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from paddle_trainers.bench.records.logs import JobFailed, read_log
from paddle_trainers.bench.records.reader import read_record
from paddle_trainers.bench.records.runs import MeasuredRun, RunGroup
from paddle_trainers.bench.records.schema import RECORD_NAME
from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError
from paddle_trainers.run_files import LOG_FILE, RESULTS_FILE

_RUN_FOLDER = re.compile(r"run-\d+")
_VARIANT_FOLDER = re.compile(r"\d\d+_(?P<label>.+=.*)")
_BYTES_SEARCHED = 2**20


def run_folder_name(number: int) -> str:
    return f"run-{number:02d}"


def variant_folder_name(number: int, label: str) -> str:
    safe_label = quote(label, safe="=,", errors="replace")[:200]
    return f"{number:02d}_{safe_label}"


def ran_in_rounds(groups: Sequence[RunGroup]) -> bool:
    """Whether they are variants of one sweep, whose runs of one number met the machine in one state."""
    rounds = set()
    for group in groups:
        folders = [run.source.resolve().parent for run in group.runs]
        if not all(_VARIANT_FOLDER.fullmatch(folder.parent.name) for folder in folders):
            return False
        rounds.add(tuple((folder.parent.parent, folder.name) for folder in folders))
    return len(rounds) == 1


def read_output_dir(folder: Path) -> RunGroup:
    """A training run's `output_dir`. The group has no run if the folder has no record."""
    record = folder / RECORD_NAME
    runs = [read_record(record)] if record.is_file() else []
    return RunGroup(folder.resolve().name, runs, folder)


def find_groups(paths: Sequence[Path]) -> list[RunGroup]:
    """The finished runs under the paths, grouped by job. A job whose label is taken is labelled with its path."""
    groups: list[RunGroup] = []
    for path in paths:
        for place, group in _groups_under(path).items():
            if any(group.label == other.label for other in groups):
                group = replace(group, label=str(place))
            groups.append(group)
    return groups


def find_runs(path: Path, *, skip_failed: bool = False) -> list[MeasuredRun]:
    """The runs in a file, or under a folder. A folder with a benchmark.json is one run, whatever else it holds."""
    files = _run_files(path) if path.is_dir() else [path]
    runs = []
    for file in files:
        if file.suffix == ".json":
            runs.append(read_record(file))
            continue
        try:
            runs.extend(read_log(file))
        except JobFailed:
            if not skip_failed:
                raise
            notice(f"{printable(str(file))} is left out: its job failed.")
    if not runs:
        raise UserError(f"{path} holds no finished run. Name a {RECORD_NAME}, a log, or a folder with such files.")
    return runs


def _groups_under(path: Path) -> dict[Path, RunGroup]:
    """Each group by its place: the job's folder, or the file that was named."""
    if any((path / name).is_file() for name in (RECORD_NAME, LOG_FILE, RESULTS_FILE)):
        return {path: read_output_dir(path)}

    runs_by_place: dict[Path, list[MeasuredRun]] = {}
    for run in find_runs(path, skip_failed=True):
        place = run.source
        if path.is_dir() or place.name == RECORD_NAME:
            place = place.parent
        if _RUN_FOLDER.fullmatch(place.name):
            place = place.parent
        runs_by_place.setdefault(place, []).append(run)

    groups = {}
    for place, runs in runs_by_place.items():
        folder = place if len(runs) == 1 and place.is_dir() else None
        groups[place] = RunGroup(_label_of(place), runs, folder)
    return groups


def _label_of(place: Path) -> str:
    name = place.resolve().name
    variant = _VARIANT_FOLDER.fullmatch(name)
    return unquote(variant["label"]) if variant else name


def _run_files(folder: Path) -> list[Path]:
    if (folder / RECORD_NAME).is_file():
        return [folder / RECORD_NAME]
    files = []
    for item in sorted(folder.iterdir()):
        if item.name.startswith("."):
            continue
        if item.is_dir():
            if not item.is_symlink():
                files.extend(_run_files(item))
        elif item.suffix == ".log" or _begins_like_a_run(item):
            files.append(item)
    return files


def _begins_like_a_run(path: Path) -> bool:
    if path.suffix not in (".json", ".txt", ".out", "") or not path.is_file():
        return False
    signs = [b'"step_seconds"'] if path.suffix == ".json" else [b"global step", b"interval_runtime"]
    with path.open("rb") as file:
        start = file.read(_BYTES_SEARCHED)
    return any(sign in start for sign in signs)
