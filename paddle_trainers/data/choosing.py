"""Which files and rows of each source serve as train, dev and test."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.source_list import SPLITS, Source
from paddle_trainers.console import notice
from paddle_trainers.data.io.memory import copy_at
from paddle_trainers.data.io.splits import NO_LOCATION, UNSPLIT, assign_unsplit, find_splits, split_of
from paddle_trainers.data.reading import SplitFiles
from paddle_trainers.errors import UserError


def choose_files(settings: DataSettings, names: Sequence[str]) -> list[SplitFiles]:
    """For each of the splits `names`, the files of each source that has it."""
    sources = settings.sources()
    if not sources:
        raise UserError(NO_LOCATION)
    found = [_splits_of(source, names, settings.dev_fraction) for source in sources]
    if settings.dev_fraction and any(source.only_split == "dev" for source in sources):
        raise UserError("dev_fraction is set, but data for dev is given too. Remove one.")
    if settings.dev_fraction and all("dev" in splits for splits in found):
        raise UserError(
            f"dev_fraction is set, but {sources[0].path} has a dev split ({found[0]['dev'][0].name}). Remove one."
        )
    chosen = []
    for source, splits in zip(sources, found, strict=True):
        chosen += _files_of(source, splits, names, settings.dev_fraction)
    for name in names:
        if not any(files.name == name for files in chosen):
            raise _no_split(name, sources, found)
    return sorted(chosen, key=lambda files: names.index(files.name))


def present_splits(settings: DataSettings) -> list[str]:
    """Those that a training could read. It reads no rows."""
    present: set[str] = set()
    for source in settings.sources():
        present |= _splits_of(source, SPLITS, settings.dev_fraction).keys()
    if settings.dev_fraction and "train" in present:
        present.add("dev")
    return [name for name in SPLITS if name in present]


def files_of_every_split(source: Source) -> list[SplitFiles]:
    """Every split that is there, where a run takes those that it is asked for."""
    found = find_splits(source.path, source.splits)
    if source.only_split:
        found = _only_split(source, found)
    elif UNSPLIT in found and (len(found) > 1 or source.name):
        role = _role_in_mix(source, found) if source.name else None
        found = assign_unsplit(found, role or "train")
    return [SplitFiles(name, found[name], source) for name in (*SPLITS, UNSPLIT) if name in found]


def choose_rows(count: int, files: SplitFiles, settings: DataSettings, seed: int) -> np.ndarray:
    rows = np.arange(count)
    if files.held_out:
        if count < 2:
            raise UserError(
                f"dev_fraction needs at least 2 rows, one to train on and one to hold out, and {files.origin} has one."
            )
        dev_size = min(max(1, round(count * files.held_out)), count - 1)
        # RandomState's stream is the one that NumPy keeps the same across versions, as a resumed run needs.
        order = np.random.RandomState(seed % 2**32).permutation(count)
        rows = np.sort(order[:dev_size] if files.name == "dev" else order[dev_size:])
    most = settings.max_train_samples if files.name == "train" else settings.max_eval_samples
    return rows[:most]


def _splits_of(source: Source, names: Sequence[str], dev_fraction: float) -> dict[str, list[Path]]:
    found = find_splits(source.path, source.splits)
    if source.only_split:
        return _only_split(source, found)
    if UNSPLIT not in found:
        return found
    role = _role_in_mix(source, found) if source.name else None
    if role is None:
        only_one_split = len(names) == 1 and len(found) == 1 and (names[0] == "test" or not dev_fraction)
        role = names[0] if only_one_split else "train"
    return assign_unsplit(found, role)


def _only_split(source: Source, found: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """The files of the split that the source was given for: all that it has, or of several splits that one."""
    split = source.only_split
    if len(found) == 1:
        return {split: next(iter(found.values()))}
    if split not in found and UNSPLIT in found:
        found = assign_unsplit(found, split)
    if split not in found:
        raise UserError(f"{source.path} is given for {split}, and has only {' and '.join(found)}. Name one file.")
    return {split: found[split]}


def _role_in_mix(source: Source, found: dict[str, list[Path]]) -> str | None:
    """A shell turns `data/*.jsonl` into a list, whose dev.jsonl must not be trained on unless it has a weight."""
    named = {split_of(file) for file in found[UNSPLIT]}
    if len(found) == 1 and len(named) == 1 and UNSPLIT not in named and not source.weight:
        return named.pop()
    return "dev" if source.weight == 0 else None


def _files_of(
    source: Source, splits: dict[str, list[Path]], names: Sequence[str], dev_fraction: float
) -> list[SplitFiles]:
    held_out = dev_fraction if "train" in splits and "dev" not in splits else 0.0
    if held_out:
        splits = {**splits, "dev": splits["train"]}
    if source.name and source.weight and not source.only_split and "train" in names and "train" not in splits:
        raise UserError(f"{source.path} has a weight, but no train split. Give a folder that holds train.jsonl.")
    used = [name for name in names if name in splits and (name != "train" or source.weight != 0)]
    if source.name and not used:
        notice(f"{source.path} is not used, since it adds nothing to {' or '.join(names)}.")
    return [SplitFiles(name, splits[name], source, held_out if name != "test" else 0.0) for name in used]


def _no_split(name: str, sources: Sequence[Source], found: Sequence[dict[str, list[Path]]]) -> UserError:
    first = sources[0]
    hold_out = ", or set dev_fraction (such as 0.1) to hold out part of train" if name == "dev" else ""
    if first.only_split or copy_at(first.path):
        return UserError(f'The data has no {name} split. Give its splits in a dict, as {{"{name}": ...}}{hold_out}.')
    lack = f"{first.path} has no" if len(sources) == 1 else "No source has a"
    tested = [source for source, splits in zip(sources, found, strict=True) if "test" in splits]
    if name == "dev" and tested:
        return UserError(f"{lack} dev split. {_how_to_use_test(tested[0])}")
    return UserError(f"{lack} {name} split. Give a folder that holds {name}.jsonl{hold_out}.")


def _how_to_use_test(source: Source) -> str:
    entry = json.dumps({"path": source.path, "splits": {**source.splits, "dev": source.splits.get("test", "test")}})
    return (
        f"To evaluate on the test split, give the source in dataset_name_or_path as {entry}. Or set dev_fraction "
        "(such as 0.1) to hold out part of train."
    )
