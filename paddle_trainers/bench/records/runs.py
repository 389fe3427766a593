"""A run as the gate and the reports see it, whether it was read from a benchmark.json or from a log."""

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

    def phase_seconds(self, *, detailed: bool = True) -> dict[str, np.ndarray]:
        """Each phase's time per step, after warm-up. A log can tell only the reader from the rest."""
        phases: dict[str, np.ndarray]
        if detailed and self.record:
            phases = {name: self.measured(name) for name in PHASES}
            rest = "other"
        else:
            phases = {"reader": self.measured("reader")}
            rest = "compute"
        phases[rest] = np.maximum(self.measured("seconds") - sum(phases.values()), 0)
        return phases


@dataclass(frozen=True)
class RunGroup:
    """Runs of one job, under the name that tables and charts show."""

    label: str
    runs: list[MeasuredRun]
    folder: Path | None = None  # where the job's metrics, scores and generated rows are
