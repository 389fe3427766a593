"""Results in the formats of the services that track benchmarks from commit to commit."""

from collections.abc import Mapping, Sequence

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.figures import MEASURES, figures_of, job_name

_SPEED_MEASURES = ("tokens_per_second", "ips")
_MEMORY_MEASURES = ("peak_memory_mb",)
_TIPC_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def tracker_files(groups: Sequence[RunGroup]) -> dict[str, object]:
    """The JSON content of each file, by its name."""
    files: dict[str, object] = {
        "github-speed.json": _github_action_benchmark(groups, _SPEED_MEASURES),
        "github-memory.json": _github_action_benchmark(groups, _MEMORY_MEASURES),
        "bencher.json": _bencher(groups),
    }
    for number, group in enumerate(groups, 1):
        name = "tipc.json" if len(groups) == 1 else f"tipc-{number}.json"
        files[name] = _tipc(group)
    return files


def _by_unique_name(groups: Sequence[RunGroup]) -> dict[str, RunGroup]:
    names = [job_name(group) for group in groups]
    named = {}
    for name, group in zip(names, groups, strict=True):
        unique_name = name if names.count(name) == 1 else f"{name} {group.label}"
        named[unique_name] = group
    return named


def _github_action_benchmark(groups: Sequence[RunGroup], measures: Sequence[str]) -> list[dict[str, object]]:
    """That action takes one direction per file, so speed and memory each get their own."""
    entries = []
    for name, group in _by_unique_name(groups).items():
        for measure, figure in figures_of(group.runs).items():
            if measure not in measures:
                continue
            entry = {"name": f"{name} {measure}", "unit": MEASURES[measure].unit, "value": figure.value}
            if figure.half_width is not None:
                entry["range"] = f"± {format_number(figure.half_width)}"
            entry["extra"] = f"runs: {len(group.runs)}"
            entries.append(entry)
    return entries


def _bencher(groups: Sequence[RunGroup]) -> dict[str, dict[str, dict[str, float]]]:
    results: dict[str, dict[str, dict[str, float]]] = {}
    for name, group in _by_unique_name(groups).items():
        for measure, figure in figures_of(group.runs).items():
            if measure not in _SPEED_MEASURES + _MEMORY_MEASURES:
                continue
            metric = {"value": figure.value}
            if figure.half_width is not None:
                metric["lower_value"] = figure.value - figure.half_width
                metric["upper_value"] = figure.value + figure.half_width
            results.setdefault(name, {})[measure.replace("_", "-")] = metric
    return results


def _tipc(group: RunGroup) -> dict[str, object]:
    """The result that Paddle's benchmark platform takes. Its `ips` is the total over all cards."""
    run = group.runs[0]
    figures = figures_of(group.runs)
    record: Mapping[str, object] = run.record or {}
    config = run.record["config"] if run.record else {}
    workload = run.record["workload"] if run.record else {}
    versions: Mapping[str, object] = run.record["versions"] if run.record else {}
    ranks = run.record["ranks"] if run.record else 1
    dtype = str(workload.get("dtype", ""))
    return {
        "model_branch": record.get("branch") or "",
        "model_commit": record.get("commit") or "",
        "model_name": job_name(group),
        "batch_size": config.get("per_device_train_batch_size") or int(run.columns["rows"].max(initial=0)),
        "fp_item": _TIPC_PRECISIONS.get(dtype, dtype),
        "run_mode": "DP",
        "convergence_value": figures["loss"].value if "loss" in figures else "",
        "convergence_key": "loss:",
        "ips": round(figures["ips"].value * ranks, 3) if "ips" in figures else 0,
        "speed_unit": "sample/sec",
        "device_num": f"N1C{ranks}",
        "model_run_time": round(float(run.columns["seconds"].sum())),
        "frame_commit": versions.get("paddle_commit") or "",
        "frame_version": versions.get("paddle") or "",
    }
