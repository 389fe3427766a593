"""Writes benchmark.json, the record of one training process. docs/benchmarking.md defines its fields."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from paddle_trainers.bench.records.environment import describe_machine, describe_source, describe_versions
from paddle_trainers.storage import write_text
from paddle_trainers.timing import PHASES, StepSample

FORMAT_VERSION = 1
RECORD_NAME = "benchmark.json"
# A job also writes its record to the path in this variable, which is how `bench ab` finds it.
RECORD_VARIABLE = "PADDLE_TRAINERS_BENCHMARK_FILE"


def write_benchmark(
    path: Path,
    *,
    steps: Sequence[StepSample],
    config: Mapping[str, Any],
    workload: Mapping[str, Any],
    ranks: int,
    threads: int,
    device: str,
    warmup_steps: int,
    matmul_flops_per_second: float | None,
    counted_work: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write the record to `path` and return it.

    Summaries leave out this process's first `warmup_steps`, or none if no step would remain. They are None when
    there is no step. `workload` is what must be equal for two runs to be comparable.
    """
    left_out = warmup_steps if len(steps) > warmup_steps else 0
    record = {
        "format_version": FORMAT_VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        **_summarise(steps[left_out:], ranks, matmul_flops_per_second),
        "peak_memory_mb": max((step.peak_memory_mb for step in steps), default=None),
        "warmup_steps": left_out,
        "ranks": ranks,
        "threads": threads,
        "device": device,
        "machine": describe_machine(),
        "versions": describe_versions(),
        **describe_source(),
        "workload": workload,
        "config": config,
        "counted_work": counted_work and {**counted_work, "padded_tokens": sum(step.padded_tokens for step in steps)},
    }
    record = _finite(record)
    record["steps"] = {field.name: _column(steps, field.name) for field in fields(StepSample)}
    write_text(path, _layout(record))
    return record


def _summarise(steps: Sequence[StepSample], ranks: int, matmul_rate: float | None) -> dict[str, Any]:
    """Every rate is a sum of counts over a sum of seconds."""

    def total(name: str) -> float:
        return sum(getattr(step, name) for step in steps)

    def per(amount: float, unit: float) -> float | None:
        return amount / unit if unit else None

    seconds = total("seconds")
    has_flops = all(step.model_flops is not None for step in steps)
    flop_rate = per(total("model_flops"), seconds) if has_flops else None
    slowest = Counter(step.slowest_rank for step in steps).most_common(1)
    return {
        "ips": per(total("rows") / ranks, seconds),
        "tokens_per_second": per(total("real_tokens"), seconds),
        "step_seconds": per(seconds, len(steps)),
        "phase_seconds": {phase: per(total(phase), len(steps)) for phase in PHASES},
        "tokens": {kind: total(f"{kind}_tokens") for kind in ("real", "supervised", "padded")},
        "model_flops_per_second": flop_rate,
        "matmul_flops_per_second": matmul_rate,
        "matmul_share": flop_rate / (matmul_rate * ranks) if flop_rate and matmul_rate else None,
        "slowest_rank": slowest[0][0] if slowest else None,
    }


def _column(steps: Sequence[StepSample], name: str) -> list[Any]:
    values = [getattr(step, name) for step in steps]
    if name == "seconds" or name in PHASES:
        return [round(value, 7) for value in values]
    return [value if value is None or math.isfinite(value) else None for value in values]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _layout(record: Mapping[str, Any]) -> str:
    """Indented JSON, but with each column of steps on one line, so that the summary stays readable."""
    head = json.dumps({key: value for key, value in record.items() if key != "steps"}, indent=2)
    columns = [f'    "{name}": {json.dumps(values, separators=(",", ":"))}' for name, values in record["steps"].items()]
    return head.removesuffix("\n}") + ',\n  "steps": {\n' + ",\n".join(columns) + "\n  }\n}\n"
