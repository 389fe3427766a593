"""Results in the formats of the services that track benchmarks from commit to commit."""

from collections.abc import Mapping, Sequence

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.figures import MEASURES, figures_of, has_lora, model_name
from paddle_trainers.bench.reports.tipc import tipc_result

_SPEED_MEASURES = ("tokens_per_second", "ips")
_MEMORY_MEASURES = ("peak_memory_mb",)


def tracker_files(groups: Sequence[RunGroup], job: str = "") -> dict[str, object]:
    """The JSON content of each file, by its name. It is empty where the runs have none of the file's measures."""
    series = _by_series_name(groups)
    measures = {name: _bencher_measures(group) for name, group in series.items()}
    measures = {name: values for name, values in measures.items() if values}
    files: dict[str, object] = {
        "github-speed.json": _github_action_benchmark(series, _SPEED_MEASURES, job),
        "github-memory.json": _github_action_benchmark(series, _MEMORY_MEASURES, job),
        "bencher.json": measures,
        "bencher-v1.json": {name: [{"parameters": {}, "measures": values}] for name, values in measures.items()},
    }
    for number, (name, group) in enumerate(series.items(), 1):
        file_name = "tipc.json" if len(series) == 1 else f"tipc-{number}.json"
        files[file_name] = tipc_result(group, name)
    return files


def _by_series_name(groups: Sequence[RunGroup]) -> dict[str, RunGroup]:
    names = [_series_name(group) for group in groups]
    named = {}
    for name, group in zip(names, groups, strict=True):
        unique_name = name if names.count(name) == 1 else f"{name} {group.label}"
        named[unique_name] = group
    return named


def _series_name(group: RunGroup) -> str:
    """The same from one commit to the next: the model, what is trained unless that is all of it, a sweep's settings."""
    run = group.runs[0]
    config = {**run.record["config"], "lora": has_lora(run.record)} if run.record else {}
    variant = group.label if "=" in group.label else ""
    swept = {setting.partition("=")[0] for setting in variant.split(",")}
    methods = {
        "lora": "lora",
        "adapter": str(config.get("adapter")),
        "fuse_adapters": "fusion",
        "weight_quantize_algo": str(config.get("weight_quantize_algo")),
    }
    used = [word for key, word in methods.items() if config.get(key) and key not in swept]
    return " ".join(part for part in (model_name(run), *used, variant) if part)


def _github_action_benchmark(
    series: Mapping[str, RunGroup], measures: Sequence[str], job: str
) -> list[dict[str, object]]:
    """That action takes one direction per file, so speed and memory each get their own."""
    entries = []
    for name, group in series.items():
        for measure, figure in figures_of(group.runs).items():
            if measure not in measures:
                continue
            entry = {"name": f"{name} {measure}", "unit": MEASURES[measure].unit, "value": figure.value}
            if figure.half_width is not None:
                entry["range"] = f"± {format_number(figure.half_width)}"
            entry["extra"] = f"runs: {len(group.runs)}" + (f"\njob: {job}" if job else "")
            entries.append(entry)
    return entries


def _bencher_measures(group: RunGroup) -> dict[str, dict[str, float]]:
    measures = {}
    for measure, figure in figures_of(group.runs).items():
        if measure not in _SPEED_MEASURES + _MEMORY_MEASURES:
            continue
        metric = {"value": figure.value}
        if figure.half_width is not None:
            metric["lower_value"] = max(figure.value - figure.half_width, 0)
            metric["upper_value"] = figure.value + figure.half_width
        measures[measure.replace("_", "-")] = metric
    return measures
