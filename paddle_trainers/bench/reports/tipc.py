"""The result file of Paddle's benchmark platform, with the fields that its tools/scripts/analysis.py writes."""

from collections.abc import Mapping

from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.figures import figures_of

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def tipc_result(group: RunGroup, name: str) -> dict[str, object]:
    """Its `ips` is the total over all cards."""
    run = group.runs[0]
    figures = figures_of(group.runs)
    record: Mapping[str, object] = run.record or {}
    config = run.record["config"] if run.record else {}
    workload = run.record["workload"] if run.record else {}
    versions: Mapping[str, object] = run.record["versions"] if run.record else {}
    ranks = run.record["ranks"] if run.record else 1

    batch_size = config.get("per_device_train_batch_size") or int(run.columns["rows"].max(initial=0))
    dtype = str(workload.get("dtype", ""))
    precision = _PRECISIONS.get(dtype, dtype)
    layout = _layout(config, ranks)
    name_parts = [*name.split(), f"bs{batch_size}", precision, layout]
    return {
        "model_branch": record.get("branch") or "",
        "model_commit": record.get("commit") or "",
        "model_name": "_".join(part for part in name_parts if part),
        "batch_size": batch_size,
        "fp_item": precision,
        "run_mode": "DP" if layout == "DP" else "Collective",
        "convergence_value": figures["loss"].value if "loss" in figures else "",
        "convergence_key": "loss:",
        "ips": round(figures["ips"].value * ranks, 3) if "ips" in figures else 0,
        "speed_unit": "sample/sec",
        "device_num": f"N{record.get('nodes') or 1}C{ranks}",
        "model_run_time": round(float(run.columns["seconds"].sum())),
        "frame_commit": versions.get("paddle_commit") or "",
        "frame_version": versions.get("paddle") or "",
    }


def _layout(config: Mapping[str, object], ranks: int) -> str:
    """How the ranks share the work, as DP, DP2-MP2-PP1 or DP1-MP1-PP1-Sharding4."""
    tensor = _degree(config, "tensor_parallel_degree")
    pipeline = _degree(config, "pipeline_parallel_degree")
    sequence = _degree(config, "sequence_parallel_size")
    replicas = max(ranks // (tensor * pipeline * sequence), 1)
    shards = 1
    if config.get("sharding"):
        given = _degree(config, "sharding_parallel_degree")
        shards = given if given > 1 else replicas
    if tensor == pipeline == sequence == shards == 1:
        return "DP"

    layout = f"DP{replicas // shards}-MP{tensor}-PP{pipeline}"
    if shards > 1:
        layout += f"-Sharding{shards}"
    if sequence > 1:
        layout += f"-SP{sequence}"
    return layout


def _degree(config: Mapping[str, object], key: str) -> int:
    """PaddleNLP writes -1 for none."""
    value = config.get(key)
    return max(value, 1) if isinstance(value, int) else 1
