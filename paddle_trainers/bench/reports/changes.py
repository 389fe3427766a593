"""What was done differently in the jobs of one report."""

from collections.abc import Sequence

from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.records.schema import RecordHeader
from paddle_trainers.bench.settings import telling_settings

Changes = dict[str, list[object]]  # by a setting's name, its value in each job

# A setting that names a folder, and the field of the workload that shows whether it held the same.
_CONTENTS = {"model_name_or_path": "model_starting_weights", "dataset_name_or_path": "train_data"}
_FIRST = ("model_name_or_path", "dataset_name_or_path", "task", "lora", "adapter", "weight_quantize_algo", "ranks")


def find_changes(groups: Sequence[RunGroup]) -> Changes:
    """The settings, versions and hardware that differ, the weightiest first. Empty if any job has only a log."""
    records = [group.runs[0].record for group in groups if group.runs and group.runs[0].record]
    if len(records) < max(len(groups), 2):
        return {}
    descriptions = [_describe(record) for record in records]
    for key, content in _CONTENTS.items():
        is_one_name = _all_equal([description.get(key) for description in descriptions])
        if is_one_name and not _all_equal([record["workload"].get(content) for record in records]):
            for description, record in zip(descriptions, records, strict=True):
                description[key] = record["config"].get(key)

    changes = {}
    for key in dict.fromkeys([*_FIRST, *descriptions[0]]):
        if not all(key in description for description in descriptions):
            continue
        values = [description[key] for description in descriptions]
        if not _all_equal(values):
            changes[key] = values
    return changes


def _describe(record: RecordHeader) -> dict[str, object]:
    return {
        **telling_settings(record["config"]),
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
