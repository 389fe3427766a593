"""The headline figures of a group of runs, for every kind of output."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.gate.intervals import ERROR_RATE, mean
from paddle_trainers.bench.records.runs import Group, Run


@dataclass(frozen=True)
class Figure:
    """The mean over runs, and the half-width of its 95% interval if there are several."""

    value: float
    reach: float | None

    def __str__(self) -> str:
        spread = f" ± {self.reach / self.value:.1%}" if self.reach and self.value else ""
        return number(self.value) + ("" if spread == " ± 0.0%" else spread)


number = format_number  # MIGRATE: use bench.formatting.format_number


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def _step_milliseconds(run: Run) -> float | None:
    seconds = run.measured("seconds")
    return float(seconds.mean()) * 1000 if seconds.size else None


def _matmul_percent(run: Run) -> float | None:
    achieved, possible = run.rate("model_flops"), run.record.get("matmul_flops_per_second")
    return 100 * achieved / (possible * run.record["ranks"]) if achieved and possible else None


def _padding_percent(run: Run) -> float | None:
    padded, real = run.rate("padded_tokens"), run.rate("real_tokens")
    return 100 * padded / (padded + real) if real and padded is not None else None


MEASURES: dict[str, tuple[str, Callable[[Run], float | None]]] = {
    "tokens_per_second": ("tokens/s", lambda run: run.rate("real_tokens")),
    "ips": ("samples/s/device", lambda run: run.rate("rows")),
    "step_ms": ("ms/step", _step_milliseconds),
    "peak_memory_mb": ("peak MB", lambda run: run.peak_memory_mb),
    "gflops": ("model GFLOP/s", lambda run: _scaled(run.rate("model_flops"), 1e-9)),
    "matmul_percent": ("% of matmul rate", _matmul_percent),
    "padding_percent": ("% padding", _padding_percent),
    "loss": ("last loss", lambda run: float(run.columns["loss"][-1]) if run.columns["loss"].size else None),
}


def figures(runs: Sequence[Run]) -> dict[str, Figure]:
    """The measures that every one of the runs has."""
    found = {}
    for name, (_, measure) in MEASURES.items():
        values = [measure(run) for run in runs]
        if values and all(value is not None and math.isfinite(value) for value in values):
            estimate = mean(np.array(values))
            reach = None if estimate.error is None else estimate.bounds(ERROR_RATE)[1] - estimate.value
            found[name] = Figure(estimate.value, reach)
    return found


def table(groups: Sequence[Group]) -> list[list[str]]:
    """A header, then a row per group."""
    known = [figures(group.runs) for group in groups]
    names = [name for name in MEASURES if any(name in row for row in known)]
    rows = [
        [group.label, str(len(group.runs)), *(str(row.get(name, "")) for name in names)]
        for group, row in zip(groups, known, strict=True)
    ]
    return [["job", "runs", *(MEASURES[name][0] for name in names)], *rows]
