"""Reads runs: benchmark.json files, and plain logs of any program that prints the step line."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.bench.records.record import FORMAT_VERSION, RECORD_NAME
from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object
from paddle_trainers.timing import PHASES

LOG_WARMUP_STEPS = 2
FAILURE_MARK = "paddle-trainers bench: the job"

_STEP = re.compile(r"global step (\d{1,15}) */ *(\d{1,15})")
_FIELD = re.compile(r"\b(\w+): *([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))", re.IGNORECASE)
_NEEDED = ("loss", "avg_reader_cost", "avg_batch_cost", "avg_samples", "ips")


class JobFailed(UserError):
    """A job ended badly, now or in a stored log."""


@dataclass(frozen=True)
class Run:
    """One process. `columns` has a value per step (per step line, for a log); `rows` in it is per device."""

    source: Path
    columns: dict[str, np.ndarray]
    warmup_steps: int
    peak_memory_mb: float | None
    record: dict[str, Any] = field(default_factory=dict)  # benchmark.json without its steps; empty for a log

    def with_warmup(self, steps: int | None) -> "Run":
        return self if steps is None else replace(self, warmup_steps=steps)

    def measured(self, name: str) -> np.ndarray:
        return self.columns[name][self.warmup_steps :]

    def rate(self, name: str) -> float | None:
        """A column's count per second, after warm-up."""
        if name not in self.columns or not self.measured("seconds").size:
            return None
        rate = float(self.measured(name).sum() / self.measured("seconds").sum())
        return rate if np.isfinite(rate) else None

    def phases(self, *, detailed: bool = True) -> dict[str, np.ndarray]:
        """Seconds per step after warm-up. A log knows only the reader's share."""
        names, rest = (PHASES, "other") if detailed and self.record else (("reader",), "compute")
        known = {name: self.measured(name) for name in names}
        return {**known, rest: np.maximum(self.measured("seconds") - sum(known.values()), 0)}


@dataclass(frozen=True)
class Group:
    """Runs of one job, under the name that tables and charts show."""

    label: str
    runs: list[Run]
    folder: Path | None = None  # where the job's metrics, scores and generated rows are


def read_record(path: Path) -> Run:
    record = read_json_object(path)
    if record.get("format_version") != FORMAT_VERSION:
        raise UserError(
            f"{path} is not a {RECORD_NAME} of format {FORMAT_VERSION} (its format_version is "
            f"{record.get('format_version')!r}). Name another file, or upgrade paddle-trainers if a newer one wrote it."
        )
    try:
        columns = {name: np.array(values, dtype=float) for name, values in record.pop("steps").items()}
        columns["rows"] = columns["rows"] / int(record["ranks"])
        timed = np.stack([columns[name] for name in ("step", "seconds", "rows", *PHASES)])
        memory = record["peak_memory_mb"] and float(record["peak_memory_mb"])
        sound = (
            all(column.shape == columns["loss"].shape and column.ndim == 1 for column in columns.values())
            and np.isfinite(timed).all()
            and (columns["seconds"] > 0).all()
            and all(isinstance(record[name], dict) for name in ("workload", "machine", "versions", "config"))
        )
        if not sound:
            raise ValueError("its steps or descriptions are incomplete")
        return Run(path, columns, int(record["warmup_steps"]), memory or None, record)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}: {error}). Run the job again.") from error


def read_log(path: Path) -> list[Run]:
    """The runs in a log. A step that repeats is another rank's line; a step that goes back starts another run."""
    runs: list[list[dict[str, float]]] = []
    crash, harmless = None, False
    try:
        with path.open(encoding="utf-8", errors="replace") as lines:
            for number, line in enumerate(lines, 1):
                if line.startswith(FAILURE_MARK) or ("Traceback (most recent call last)" in line and not harmless):
                    crash = number
                harmless = line.startswith("Exception ignored")  # Python says so before a finaliser's traceback
                if not (values := _parse_step_line(line)):
                    continue
                if not 0 < values["avg_batch_cost"] < np.inf or not 0 <= values["avg_reader_cost"] < np.inf:
                    raise UserError(f"{path}, line {number}: the step's cost is not a positive time. Fix the job.")
                crash = None
                if not runs or values["step"] < runs[-1][-1]["step"]:
                    runs.append([values])
                elif values["step"] > runs[-1][-1]["step"]:
                    runs[-1].append(values)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if crash:
        raise JobFailed(f"{path} is the log of a job that failed (see line {crash}). Run it again, or remove the log.")
    if not runs:
        raise UserError(
            f"{path} has no step line (global step N / M, loss: ..., avg_batch_cost: ..., ips: ...). "
            "Check that the job trains, with logging_steps=1."
        )
    return [_run_of_lines(path, lines) for lines in runs]


def _parse_step_line(line: str) -> dict[str, float] | None:
    if not (step := _STEP.search(line)):
        return None
    values = {name: float(value) for name, value in _FIELD.findall(line, step.end())}
    return {**values, "step": float(step[1])} if all(name in values for name in _NEEDED) else None


def _run_of_lines(path: Path, lines: list[dict[str, float]]) -> Run:
    def column(name: str) -> np.ndarray:
        return np.array([line.get(name, np.nan) for line in lines])

    def present(name: str) -> bool:
        return all(name in line for line in lines)

    names = {"step": "step", "loss": "loss", "seconds": "avg_batch_cost", "reader": "avg_reader_cost"}
    names |= {"rows": "avg_samples", "ppl": "ppl"}
    names["peak_memory_mb"] = "max_mem_allocated" if present("max_mem_allocated") else "peak_memory"
    columns = {ours: column(theirs) for ours, theirs in names.items() if present(theirs)}
    if present("tokens_per_second"):
        columns["real_tokens"] = column("tokens_per_second") * columns["seconds"]
    memory = float(columns["peak_memory_mb"].max()) if "peak_memory_mb" in columns else 0
    return Run(path, columns, LOG_WARMUP_STEPS, memory if 0 < memory < np.inf else None)


def find_runs(path: Path, *, skip_failed: bool = False) -> list[Run]:
    """The runs in a file, or under a folder. A folder with a benchmark.json is one run, whatever else it holds."""
    runs = []
    for file in _run_files(path) if path.is_dir() else [path]:
        try:
            runs += [read_record(file)] if file.suffix == ".json" else read_log(file)
        except JobFailed:
            if not skip_failed:
                raise
            notice(f"{printable(str(file))} is left out: its job failed.")
    if not runs:
        raise UserError(f"{path} holds no finished run. Name a {RECORD_NAME}, a log, or a folder with such files.")
    return runs


def _run_files(folder: Path) -> list[Path]:
    if (folder / RECORD_NAME).is_file():
        return [folder / RECORD_NAME]
    files = []
    for item in sorted(folder.iterdir()):
        if item.name.startswith("."):
            continue
        if item.is_dir():
            files += [] if item.is_symlink() else _run_files(item)
        elif item.suffix == ".log" or _begins_like_a_run(item):
            files.append(item)
    return files


def _begins_like_a_run(path: Path) -> bool:
    if path.suffix not in (".json", ".txt", ".out", "") or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(2**20)
    return (b'"step_seconds"' if path.suffix == ".json" else b"global step") in head
