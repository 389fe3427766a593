"""Reads runs from the log of any program that prints the step line, or the line of PaddleNLP's own Trainer."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from paddle_trainers.bench.records.pauses import stored_pauses, without_pauses
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.errors import UserError

LOG_WARMUP_STEPS = 2
FAILURE_MARK = "paddle-trainers bench: the job"  # begins the last line of a failed job's log

StepLine = dict[str, float]  # the numbers of one line, by their printed names

_STEP = re.compile(r"global step (\d{1,15}) */ *(\d{1,15})")
_FIELD = re.compile(r"\b(\w+): *([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))", re.IGNORECASE)
_REQUIRED_FIELDS = ("loss", "avg_reader_cost", "avg_batch_cost", "avg_samples", "ips")
_STOCK_FIELDS = ("global_step", "interval_runtime", "interval_samples_per_second", "interval_steps_per_second")
_MB_PER_GB = 1024


class JobFailed(UserError):
    """A job ended badly, now or in a stored log."""


def read_log(path: Path) -> list[MeasuredRun]:
    """The runs in a log, which may hold several, one after the other."""
    try:
        with path.open(encoding="utf-8", errors="replace") as lines:
            step_lines = _read_step_lines(path, lines)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not step_lines:
        raise UserError(
            f"{path} has no step line (global step N / M, loss: ..., avg_batch_cost: ..., ips: ...), and no line of "
            "PaddleNLP's Trainer (loss: ..., global_step: ..., interval_runtime: ...). Check that the job trains, "
            "with logging_steps=1."
        )
    # A job may print both kinds, and PaddleNLP's says less.
    step_lines = [line for line in step_lines if "avg_reader_cost" in line] or step_lines
    pauses = stored_pauses(path)
    return [without_pauses(_to_run(path, lines), pauses) for lines in _split_into_runs(step_lines)]


def parse_line(line: str) -> StepLine | None:
    """Of either kind, under the step line's names."""
    return _parse_step_line(line) or _parse_stock_line(line)


def _read_step_lines(path: Path, lines: Iterable[str]) -> list[StepLine]:
    """The job has failed if no step follows its last sign of a crash."""
    step_lines = []
    crashed_at = None
    previous = ""
    for number, line in enumerate(lines, 1):
        if _is_crash(line, previous):
            crashed_at = number
        previous = line

        values = parse_line(line)
        if values is None:
            continue
        if not 0 < values["avg_batch_cost"] < math.inf or not 0 <= values.get("avg_reader_cost", 0) < math.inf:
            raise UserError(f"{path}, line {number}: the step's cost is not a positive time. Fix the job.")
        step_lines.append(values)
        crashed_at = None

    if crashed_at is not None:
        raise JobFailed(
            f"{path} is the log of a job that failed (see line {crashed_at}). Run it again, or remove the log."
        )
    return step_lines


def _is_crash(line: str, previous: str) -> bool:
    if line.startswith(FAILURE_MARK):
        return True
    in_finaliser = previous.startswith("Exception ignored")  # Python's own words, before a harmless traceback
    return "Traceback (most recent call last)" in line and not in_finaliser


def _parse_step_line(line: str) -> StepLine | None:
    step = _STEP.search(line)
    if step is None:
        return None
    values = {name: float(value) for name, value in _FIELD.findall(line, step.end())}
    values["step"] = float(step[1])
    return values if all(name in values for name in _REQUIRED_FIELDS) else None


def _parse_stock_line(line: str) -> StepLine | None:
    """It has the time and the rates since the line before it. Its rows are those of all devices."""
    if "interval_runtime" not in line:
        return None
    printed = {name: float(value) for name, value in _FIELD.findall(line)}
    if "loss" not in printed or not all(math.isfinite(printed.get(name, math.nan)) for name in _STOCK_FIELDS):
        return None
    seconds = printed["interval_runtime"]
    steps = max(round(seconds * printed["interval_steps_per_second"]), 1)
    values = {
        "step": printed["global_step"],
        "loss": printed["loss"],
        "avg_batch_cost": seconds / steps,
        "avg_samples": round(printed["interval_samples_per_second"] / (printed["interval_steps_per_second"] or 1)),
    }
    if "max_memory_allocated" in printed:
        values["max_mem_allocated"] = printed["max_memory_allocated"] * _MB_PER_GB
    return values


def _split_into_runs(step_lines: list[StepLine]) -> list[list[StepLine]]:
    """A step that goes back starts another run. A step that repeats is another rank's line, and is dropped."""
    runs: list[list[StepLine]] = []
    last_step = math.inf
    for line in step_lines:
        if line["step"] < last_step:
            runs.append([line])
        elif line["step"] > last_step:
            runs[-1].append(line)
        last_step = line["step"]
    return runs


def _to_run(path: Path, lines: list[StepLine]) -> MeasuredRun:
    on_every_line = [name for name in lines[0] if all(name in line for line in lines)]
    printed = {name: np.array([line[name] for line in lines]) for name in on_every_line}
    columns = {
        "step": printed["step"],
        "loss": printed["loss"],
        "seconds": printed["avg_batch_cost"],
        "rows": printed["avg_samples"],
    }
    if "avg_reader_cost" in printed:
        columns["reader"] = printed["avg_reader_cost"]
    if "ppl" in printed:
        columns["ppl"] = printed["ppl"]
    if "tokens_per_second" in printed:
        columns["real_tokens"] = printed["tokens_per_second"] * columns["seconds"]

    peak_memory_mb = None
    memory = printed.get("max_mem_allocated", printed.get("peak_memory"))
    if memory is not None:
        columns["peak_memory_mb"] = memory
        if 0 < memory.max() < math.inf:
            peak_memory_mb = float(memory.max())
    return MeasuredRun(path, columns, LOG_WARMUP_STEPS, peak_memory_mb)
