"""The headline figures of a group of runs, for every kind of output."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.gate.intervals import ERROR_RATE, estimate_mean
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.bench.records.schema import RecordHeader

_WIDEST_INTERVAL = 0.1  # as a share of the mean
SPREAD_LEGEND = "± is a 95% interval over runs; where that is over 10%, brackets give the lowest and the highest run"


@dataclass(frozen=True)
class Figure:
    """The mean over runs, the half-width of its 95% interval if there are several, and their extremes."""

    value: float
    half_width: float | None
    lowest: float
    highest: float

    def __str__(self) -> str:
        """The interval of two or three runs can be wider than their mean, and then says less than the runs do."""
        text = format_number(self.value)
        if not self.half_width or not self.value:
            return text
        share = abs(self.half_width / self.value)
        if share > _WIDEST_INTERVAL:
            return f"{text} ({format_number(self.lowest)} to {format_number(self.highest)})"
        percentage = f"{share:.1%}"
        return text if percentage == "0.0%" else f"{text} ± {percentage}"


@dataclass(frozen=True)
class Measure:
    unit: str
    of_run: Callable[[MeasuredRun], float | None]  # None where the run does not tell


def _step_milliseconds(run: MeasuredRun) -> float | None:
    return float(run.measured("seconds").mean()) * 1000 if run.num_measured_steps else None


def _gigaflops(run: MeasuredRun) -> float | None:
    rate = run.rate("model_flops")
    return None if rate is None else rate * 1e-9


def _matmul_percent(run: MeasuredRun) -> float | None:
    if run.record is None:
        return None
    achieved = run.rate("model_flops")
    possible_per_rank = run.record.get("matmul_flops_per_second")
    if not achieved or not possible_per_rank:
        return None
    return 100 * achieved / (possible_per_rank * run.record["ranks"])


def _padding_percent(run: MeasuredRun) -> float | None:
    padded = run.rate("padded_tokens")
    real = run.rate("real_tokens")
    if padded is None or not real:
        return None
    return 100 * padded / (padded + real)


def _last_loss(run: MeasuredRun) -> float | None:
    losses = run.columns["loss"]
    return float(losses[-1]) if losses.size else None


MEASURES = {
    "tokens_per_second": Measure("tokens/s", lambda run: run.rate("real_tokens")),
    "ips": Measure("samples/s/device", lambda run: run.rate("rows")),
    "step_ms": Measure("ms/step", _step_milliseconds),
    "peak_memory_mb": Measure("peak MB", lambda run: run.peak_memory_mb),
    "gflops": Measure("model GFLOP/s", _gigaflops),
    "matmul_percent": Measure("% of matmul rate", _matmul_percent),
    "padding_percent": Measure("% padding", _padding_percent),
    "loss": Measure("last loss", _last_loss),
}


def figures_of(runs: Sequence[MeasuredRun]) -> dict[str, Figure]:
    """The measures that every one of the runs has."""
    figures = {}
    for name, measure in MEASURES.items():
        values = [measure.of_run(run) for run in runs]
        if values and all(value is not None and math.isfinite(value) for value in values):
            figures[name] = _mean_figure(np.array(values))
    return figures


def model_name(run: MeasuredRun) -> str:
    config = run.record["config"] if run.record else {}
    path = str(config.get("model_name_or_path") or "training")
    return path.rstrip("/").rpartition("/")[2]


def has_lora(record: RecordHeader) -> bool:
    """From Python, LoRA is added to the model, and no setting says so."""
    return bool(record["config"].get("lora")) or record["workload"].get("lora", "off") != "off"


def _mean_figure(values: np.ndarray) -> Figure:
    mean = estimate_mean(values)
    _, high = mean.bounds(ERROR_RATE)
    half_width = None if mean.standard_error is None else high - mean.value
    return Figure(mean.value, half_width, float(values.min()), float(values.max()))
