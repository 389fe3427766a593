"""Turns the keys that only PaddleNLP's run_dpo.py and run_kto.py have into ours."""

import os
from collections.abc import Mapping
from pathlib import Path

from paddle_trainers.api.settings.given import GivenValue, typed_value
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.script_keys import PREFERENCE_RENAMED, RSLORA_PLUS
from paddle_trainers.config.task_names import PREFERENCE_TASKS
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError

_FILE_KEYS = {"train": "train_dataset_path", "dev": "dev_dataset_path"}
_NOT_PACKED = "rows are not packed, so the batch size counts rows"
_NOT_PADDED = "a batch is padded at most to its longest answer"
# Each key's type, and why it has no effect.
_IDLE_KEYS: dict[str, tuple[type, str]] = {
    "zero_padding": (bool, _NOT_PACKED),
    "greedy_zero_padding": (bool, _NOT_PACKED),
    "pad_to_max_length": (bool, _NOT_PADDED),
    "pad_to_multiple_of": (int, _NOT_PADDED),
}


def with_preference_keys(given: Mapping[str, GivenValue]) -> dict[str, GivenValue]:
    """The keys of any other task stay as they are. Those scripts' configs name no task, so their data tells it."""
    kept = {name: each for name, each in given.items() if each.value is not None}
    task = typed_value("task", kept["task"], str) if "task" in kept else _task_of_data(kept)
    if task not in PREFERENCE_TASKS:
        return dict(given)
    kept.setdefault("task", GivenValue(task, "the data"))
    _take_files(kept)
    if task == "dpo" and "max_seq_len" in kept:
        _put(kept, "max_pair_length", kept["max_seq_len"], "max_seq_len")
    for old_name, name in PREFERENCE_RENAMED.items():
        if old_name in kept:
            _put(kept, name, kept.pop(old_name), old_name)
    if "lora_alpha" in kept and typed_value("lora_alpha", kept["lora_alpha"], float) == -1:
        del kept["lora_alpha"]
    rslora_plus = kept.pop("rslora_plus", None)
    if rslora_plus and typed_value("rslora_plus", rslora_plus, bool):
        _take_rslora_plus(kept, rslora_plus.source)
    for name, (kind, reason) in _IDLE_KEYS.items():
        if name in kept and typed_value(name, kept.pop(name), kind):
            notice(f"{name} has no effect on task={task}: {reason}.")
    return kept


def _task_of_data(given: Mapping[str, GivenValue]) -> str | None:
    """Of a config of those scripts. Where its rows are unusable, dpo's reader will say why."""
    if given.keys().isdisjoint(_FILE_KEYS.values()):
        return None

    from paddle_trainers.data.preferences.reading import preference_task

    first = next(str(typed_value(name, given[name], str)) for name in _FILE_KEYS.values() if name in given)
    path = Path(first).expanduser()
    task = preference_task(path, DataSettings()) if path.is_file() else None
    return task or ("dpo" if "beta" in given or "max_seq_len" in given else None)


def _files(given: Mapping[str, GivenValue]) -> dict[str, str]:
    """By split. As in those scripts, the dev file need not exist unless it is evaluated."""
    files = {}
    for split, name in _FILE_KEYS.items():
        if name not in given:
            continue
        path = os.path.expanduser(str(typed_value(name, given[name], str)))
        is_unread = split == "dev" and "do_eval" in given and not typed_value("do_eval", given["do_eval"], bool)
        if os.path.isfile(path):
            files[split] = path
        elif not is_unread and "dataset_name_or_path" not in given:
            raise UserError(
                f"In {given[name].source}, {name} is {path!r}, which is no file. Correct it, or give a folder or a "
                "data set as dataset_name_or_path."
            )
    return files


def _take_files(given: dict[str, GivenValue]) -> None:
    files = _files(given)
    named = {name: given.pop(name) for name in _FILE_KEYS.values() if name in given}
    if not named:
        return
    name, first = next(iter(named.items()))
    other = given.get("dataset_name_or_path")
    if other and other.source == first.source:
        raise UserError(f"In {first.source}, {name} and dataset_name_or_path both name the data. Remove one.")
    if files and not (other and other.wins):
        given["dataset_name_or_path"] = GivenValue({"path": next(iter(files.values())), "splits": files}, first.source)


def _put(given: dict[str, GivenValue], name: str, value: GivenValue, old_name: str) -> None:
    """A flag wins over a file under either name."""
    present = given.get(name)
    if present and present.source == value.source and present.value != value.value:
        raise UserError(f"In {value.source}, {old_name} sets {name}, and they differ. Remove one.")
    if not (present and present.wins):
        given[name] = value


def _take_rslora_plus(given: dict[str, GivenValue], source: str) -> None:
    for name, value in RSLORA_PLUS.items():
        if name in given and typed_value(name, given[name], type(value)) != value:
            notice(f"rslora_plus sets {name} to {value}.")
        given[name] = GivenValue(value, source)
