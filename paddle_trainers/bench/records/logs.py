"""Reads runs from the log of any program that prints the step line."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.errors import UserError

LOG_WARMUP_STEPS = 2
FAILURE_MARK = "paddle-trainers bench: the job"  # begins the last line of a failed job's log

StepLine = dict[str, float]  # the numbers of one line, by their printed names

_STEP = re.compile(r"global step (\d{1,15}) */ *(\d{1,15})")
_FIELD = re.compile(r"\b(\w+): *([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf))", re.IGNORECASE)
_REQUIRED_FIELDS = ("loss", "avg_reader_cost", "avg_batch_cost", "avg_samples", "ips")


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
            f"{path} has no step line (global step N / M, loss: ..., avg_batch_cost: ..., ips: ...). "
            "Check that the job trains, with logging_steps=1."
        )
    return [_to_run(path, lines) for lines in _split_into_runs(step_lines)]


def _read_step_lines(path: Path, lines: Iterable[str]) -> list[StepLine]:
    """The job has failed if no step follows its last sign of a crash."""
    step_lines = []
    crashed_at = None
    previous = ""
    for number, line in enumerate(lines, 1):
        if _is_crash(line, previous):
            crashed_at = number
        previous = line

        values = _parse_step_line(line)
        if values is None:
            continue
        if not 0 < values["avg_batch_cost"] < math.inf or not 0 <= values["avg_reader_cost"] < math.inf:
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
        "reader": printed["avg_reader_cost"],
        "rows": printed["avg_samples"],
    }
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
