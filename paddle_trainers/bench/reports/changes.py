"""What was done differently in the jobs of one report."""

from collections.abc import Sequence

from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.records.schema import RecordHeader
from paddle_trainers.bench.reports.figures import has_lora
from paddle_trainers.bench.settings import telling_settings

Changes = dict[str, list[object]]  # by a setting's name, its value in each job

# A setting that names a folder, and the field of the workload that shows whether it held the same.
_CONTENTS = {"model_name_or_path": "model_starting_weights", "dataset_name_or_path": "train_data"}
_DIGEST_LENGTH = 8
_FIRST = (
    "model_name_or_path",
    "dataset_name_or_path",
    "task",
    "lora",
    "adapter",
    "weight_quantize_algo",
    "ranks",
    "learning_rate",
    "per_device_train_batch_size",
)


def find_changes(groups: Sequence[RunGroup]) -> Changes:
    """The settings, versions and hardware that differ, the weightiest first. Empty if any job has only a log."""
    records = [group.runs[0].record for group in groups if group.runs and group.runs[0].record]
    if len(records) < max(len(groups), 2):
        return {}
    descriptions = [_describe(record) for record in records]
    for key, content in _CONTENTS.items():
        is_one_name = _all_equal([description.get(key) for description in descriptions])
        if is_one_name and not _all_equal([record["workload"].get(content) for record in records]):
            for description, name in zip(descriptions, _distinct_names(records, key, content), strict=True):
                description[key] = name

    changes = {}
    for key in dict.fromkeys([*_FIRST, *descriptions[0]]):
        if not all(key in description for description in descriptions):
            continue
        values = [description[key] for description in descriptions]
        if not _all_equal(values):
            changes[key] = values
    return changes


def _distinct_names(records: Sequence[RecordHeader], key: str, content: str) -> list[object]:
    """The whole paths. A run from Python has none, and goes by the digest of what it read."""
    paths = [record["config"].get(key) for record in records]
    if any(paths):
        return paths
    return [str(record["workload"].get(content))[:_DIGEST_LENGTH] for record in records]


def _describe(record: RecordHeader) -> dict[str, object]:
    return {
        **telling_settings(record["config"]),
        "lora": has_lora(record),
        "ranks": record["ranks"],
        "threads": record.get("threads"),
        "device": record.get("device"),
        "cpu": record["machine"].get("cpu"),
        "paddle": record["versions"].get("paddle"),
        "paddlenlp": record["versions"].get("paddlenlp"),
        "paddle_trainers": record["versions"].get("paddle_trainers"),
    }


def _all_equal(values: Sequence[object]) -> bool:
    return all(value == values[0] for value in values)
