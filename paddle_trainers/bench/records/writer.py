"""Writes benchmark.json."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields
from datetime import datetime, timezone
from pathlib import Path
from typing import cast

from paddle_trainers.bench.records.environment import describe_git_state, describe_machine, describe_versions
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.bench.records.schema import (
    FORMAT_VERSION,
    BenchmarkRecord,
    CountedWork,
    RecordHeader,
    SpeedSummary,
    WorkCounts,
)
from paddle_trainers.storage import read_json_object, write_text
from paddle_trainers.timing import PHASES, StepSample


def write_benchmark(
    path: Path,
    *,
    steps: Sequence[StepSample],
    config: Mapping[str, object],
    workload: Mapping[str, object],
    ranks: int,
    threads: int,
    device: str,
    warmup_steps: int,
    matmul_flops_per_second: float | None,
    counted_work: WorkCounts | None = None,
    nodes: int = 1,
) -> BenchmarkRecord:
    """Write the record to `path` and return it.

    Summaries leave out this process's first `warmup_steps`, or none if no step would remain. They are None when
    there is no step. `workload` is what must be equal for two runs to be comparable.
    """
    if len(steps) <= warmup_steps:
        warmup_steps = 0
    header: RecordHeader = {
        "format_version": FORMAT_VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        **_summarise(steps[warmup_steps:], ranks, matmul_flops_per_second),
        "peak_memory_mb": max((step.peak_memory_mb for step in steps), default=None),
        "warmup_steps": warmup_steps,
        "ranks": ranks,
        "nodes": nodes,
        "threads": threads,
        "device": device,
        "machine": describe_machine(),
        "versions": describe_versions(),
        **describe_git_state(),
        "workload": dict(workload),
        "config": dict(config),
        "counted_work": _with_padding(counted_work, steps) if counted_work else None,
    }
    header = cast(RecordHeader, _null_if_not_finite(header))
    columns = {field.name: _column(steps, field.name) for field in fields(StepSample)}
    write_text(path, _to_json(header, columns))
    return {**header, "steps": columns}


def rewrite_times(run: MeasuredRun) -> None:
    """Gives the run's benchmark.json the times that `run` has, and the summaries that follow from them."""
    stored = read_json_object(run.source)
    columns = stored.pop("steps")
    for name in ("seconds", *PHASES):
        columns[name] = run.columns[name].round(7).tolist()
    names = [field.name for field in fields(StepSample)]
    steps = [StepSample(*values) for values in zip(*(columns[name] for name in names), strict=True)]
    summary = _summarise(steps[stored["warmup_steps"] :], stored["ranks"], stored["matmul_flops_per_second"])
    write_text(run.source, _to_json(cast(RecordHeader, {**stored, **summary}), columns))


def _summarise(steps: Sequence[StepSample], ranks: int, matmul_rate: float | None) -> SpeedSummary:
    """Every rate is a sum of counts over a sum of seconds."""
    seconds = sum(step.seconds for step in steps)
    rows = sum(step.rows for step in steps)
    tokens = {
        "real": sum(step.real_tokens for step in steps),
        "supervised": sum(step.supervised_tokens for step in steps),
        "padded": sum(step.padded_tokens for step in steps),
    }
    phase_totals = {phase: sum(getattr(step, phase) for step in steps) for phase in PHASES}

    known_flops = [step.model_flops for step in steps if step.model_flops is not None]
    flop_rate = _divide(sum(known_flops), seconds) if len(known_flops) == len(steps) else None
    times_slowest = Counter(step.slowest_rank for step in steps)

    return SpeedSummary(
        ips=_divide(rows / ranks, seconds),
        tokens_per_second=_divide(tokens["real"], seconds),
        step_seconds=_divide(seconds, len(steps)),
        phase_seconds={phase: _divide(total, len(steps)) for phase, total in phase_totals.items()},
        tokens=tokens,
        model_flops_per_second=flop_rate,
        matmul_flops_per_second=matmul_rate,
        matmul_share=flop_rate / (matmul_rate * ranks) if flop_rate and matmul_rate else None,
        slowest_rank=max(times_slowest, key=lambda rank: times_slowest[rank], default=None),
    )


def _divide(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def _with_padding(counts: WorkCounts, steps: Sequence[StepSample]) -> CountedWork:
    return {**counts, "padded_tokens": sum(step.padded_tokens for step in steps)}


def _column(steps: Sequence[StepSample], name: str) -> list[float | None]:
    values = [getattr(step, name) for step in steps]
    if name == "seconds" or name in PHASES:
        return [round(value, 7) for value in values]
    return [value if value is None or math.isfinite(value) else None for value in values]


def _null_if_not_finite(value: object) -> object:
    """JSON has no NaN or infinity, at any depth."""
    if isinstance(value, Mapping):
        return {key: _null_if_not_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_null_if_not_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _to_json(header: RecordHeader, columns: Mapping[str, list[float | None]]) -> str:
    """Indented JSON, but with each column of steps on one line, so that the summary stays readable."""
    open_header = json.dumps(header, indent=2).removesuffix("\n}")
    lines = [f'    "{name}": {json.dumps(values, separators=(",", ":"))}' for name, values in columns.items()]
    return open_header + ',\n  "steps": {\n' + ",\n".join(lines) + "\n  }\n}\n"
