"""A run as the gate and the reports see it, whether it was read from a benchmark.json or from a log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from paddle_trainers.bench.records.schema import RecordHeader
from paddle_trainers.timing import PHASES


@dataclass(frozen=True)
class MeasuredRun:
    """One training process.

    `columns` is named after the fields of StepSample, and has a value per step (per step line, for a log).
    Its `rows` are per device.
    """

    source: Path
    columns: dict[str, np.ndarray]
    warmup_steps: int
    peak_memory_mb: float | None
    record: RecordHeader | None = None  # None for a log

    @property
    def num_measured_steps(self) -> int:
        return self.measured("step").size

    @property
    def commit(self) -> str | None:
        return self.record.get("commit") if self.record else None

    def with_warmup(self, steps: int | None) -> "MeasuredRun":
        """None keeps the run's own warm-up."""
        return self if steps is None else replace(self, warmup_steps=steps)

    def measured(self, name: str) -> np.ndarray:
        """A column, after warm-up."""
        return self.columns[name][self.warmup_steps :]

    def rate(self, name: str) -> float | None:
        """A column's count per second, after warm-up."""
        if name not in self.columns or not self.num_measured_steps:
            return None
        rate = float(self.measured(name).sum() / self.measured("seconds").sum())
        return rate if np.isfinite(rate) else None

    def phase_seconds(self, phases: Sequence[str]) -> dict[str, np.ndarray]:
        """The time per step after warm-up of each of `shared_phases`, and then of the rest of the step."""
        seconds = {name: self.measured(name) for name in phases}
        rest = {0: "whole step", 1: "compute"}.get(len(phases), "other")
        seconds[rest] = np.maximum(self.measured("seconds") - sum(seconds.values()), 0)
        return seconds


def shared_phases(runs: Sequence[MeasuredRun]) -> list[str]:
    """Those that all the runs tell apart. A step line has only the reader, and PaddleNLP's own line has none."""
    return [name for name in PHASES if all(name in run.columns for run in runs)]


@dataclass(frozen=True)
class RunGroup:
    """Runs of one job, under the name that tables and charts show."""

    label: str
    runs: list[MeasuredRun]
    folder: Path | None = None  # where the job's metrics, scores and generated rows are
