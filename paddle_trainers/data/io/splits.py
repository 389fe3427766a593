"""Which files make up train, dev and test."""

import glob
import os
import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

from paddle_trainers.config.source_list import SPLITS, sources_in
from paddle_trainers.console import notice
from paddle_trainers.data.io import hub_datasets
from paddle_trainers.data.io.files import data_suffix
from paddle_trainers.data.io.locations import (
    DATA_SUFFIXES,
    SPLIT_OF_WORD,
    DatasetName,
    dataset_name,
    nearest_path,
    split_named,
)
from paddle_trainers.data.io.memory import copy_at
from paddle_trainers.data.io.records import quoted
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.run_files import is_from_a_run

UNSPLIT = "data"
NO_LOCATION = "Set dataset_name_or_path to a data file, a glob, or a folder with train and dev files."
_SUFFIXES = (*DATA_SUFFIXES, "")
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|notice|dataset_infos?|dataset_dict)(\.|$)", re.IGNORECASE)


def find_splits(location: str | None, roles: Mapping[str, str] | None = None) -> dict[str, list[Path]]:
    """Files by split. One file, or several whose names say nothing, come under the key UNSPLIT.

    `roles` has the source's own name for any of train, dev and test, or else a file for each.
    """
    if not location:
        raise UserError(NO_LOCATION)
    if roles and _names_files(location, roles):
        return {role: [Path(file)] for role, file in roles.items()}
    dataset = _dataset_at(location)
    if dataset is not None:
        return _by_role(location, hub_datasets.split_files(dataset), roles or {})
    found = _on_this_machine(location)
    if not roles:
        return found
    return _by_role(location, found, {role: SPLIT_OF_WORD.get(own, own) for role, own in roles.items()})


def local_files(dataset_name_or_path: object) -> list[Path]:
    """The user's files that the key stands for, in any of its forms. It reads no rows, and fetches nothing."""
    files: list[Path] = []
    for source in sources_in(dataset_name_or_path):
        dataset = _dataset_at(source.path)
        if _names_files(source.path, source.splits):
            files += map(Path, source.splits.values())
        elif dataset is None:
            files += chain.from_iterable(_on_this_machine(source.path).values())
        elif dataset.is_local:
            files += [path for path in Path(dataset.path).rglob("*") if path.is_file() and not is_from_a_run(path)]
    return files


def _names_files(location: str, roles: Mapping[str, str]) -> bool:
    """Whether the splits are files, of which the location is one."""
    return location in roles.values() and all(map(os.path.isfile, roles.values()))


def _dataset_at(location: str) -> DatasetName | None:
    """The data set that the `datasets` library is to read, if the location is one."""
    path = Path(location).expanduser()
    if os.path.isdir(path):
        return DatasetName(str(path), is_local=True) if _is_for_datasets(path) else None
    dataset = dataset_name(location)
    if dataset is not None:
        _refuse_mistyped_path(location, dataset)
    return dataset


def _on_this_machine(location: str) -> dict[str, list[Path]]:
    copy = copy_at(location)
    if copy is not None:
        return {UNSPLIT: [copy]}
    path = Path(location).expanduser()
    if os.path.isdir(path):
        return _in_folder(path)
    if os.path.exists(path):
        return {UNSPLIT: [path]}
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    files = [match for match in matches if match.is_file() and not _NOT_DATA.match(match.name)]
    files = [file for file in files if not is_from_a_run(file)] or files  # unless the glob is after just those
    if not files:
        raise UserError(
            f"No data file or folder matches {location!r}.{nearest_path(path)} Give a local file, a glob, a folder "
            "with train and dev files, or a Hugging Face data set as org/name."
        )
    splits = _by_split(files)
    if len(splits) > 1 and UNSPLIT not in splits:
        return splits
    return {UNSPLIT: files}


def _refuse_mistyped_path(location: str, dataset: DatasetName) -> None:
    """`data/e2f` has the form of a name on the Hub, which is not asked if a path on this machine is likelier."""
    path = Path(dataset.path)
    if dataset.is_local or dataset.revision or hub_datasets.is_cached(dataset):
        return
    if os.path.isdir(path.parent) or nearest_path(path):
        raise UserError(
            f"No data file or folder matches {location!r}.{nearest_path(path)} If you mean the data set of that name "
            f"on the Hugging Face Hub, write {location}@main."
        )


def _is_for_datasets(folder: Path) -> bool:
    """A folder of `save_to_disk`, or a clone whose splits only its card can tell."""
    if hub_datasets.is_saved_dataset(folder):
        return True
    if not hub_datasets.has_dataset_card(folder):
        return False
    try:
        return UNSPLIT in _in_folder(folder)
    except UserError:
        return True


def _by_role(location: str, found: Mapping[str, list[Path]], roles: Mapping[str, str]) -> dict[str, list[Path]]:
    """From a source's own names of its splits, such as `validation` or `train_sft`, to train, dev and test."""
    for own in roles.values():
        if own not in found:
            raise UserError(f"{location} has no split {own!r}.{nearest(own, found)} Its splits are {quoted(found)}.")
    splits = {role: found[own] for role, own in roles.items()}
    others = [own for own in found if own not in roles.values()]
    advice = f'Choose with dataset_name_or_path={{"path": "{location}", "splits": {{"train": ..., "dev": ...}}}}.'
    for role in SPLITS:
        exact = [own for own in others if SPLIT_OF_WORD.get(own) == role]
        fitting = exact or [own for own in others if split_of(Path(own)) == role]
        if role in splits or not fitting:
            continue
        if len(fitting) > 1:
            notice(f"{location} has several splits that could be {role}, so none is: {quoted(fitting)}. {advice}")
        else:
            splits[role] = found[fitting[0]]
    if not splits and len(found) != 1:
        raise UserError(f"{location} has the splits {quoted(found)}. {advice}")
    return splits or {UNSPLIT: next(iter(found.values()))}


def assign_unsplit(found: dict[str, list[Path]], split: str) -> dict[str, list[Path]]:
    """Files whose names say no split serve as `split`, unless others have that name."""
    found = dict(found)
    files = found.pop(UNSPLIT)
    if split not in found and (not found or len(files) == 1):
        return {split: files, **found}
    notice(f"not read, since their names say no split: {quoted(file.name for file in files)}")
    return found


def split_of(path: Path) -> str:
    """The split that a name such as `dev.json`, `train-00001-of-00004.parquet` or `e2e_test.csv` belongs to."""
    named = split_named(path.name)
    if named:
        return named
    folder_words = re.findall("[a-z]+", path.parent.name.lower())
    if len(folder_words) == 1:
        return SPLIT_OF_WORD.get(folder_words[0], UNSPLIT)
    return UNSPLIT


def _by_split(files: list[Path]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for file in files:
        splits.setdefault(split_of(file), []).append(file)
    return splits


def _data_files(folder: Path) -> list[Path]:
    try:
        files = [item for item in sorted(folder.iterdir()) if not item.is_dir() and not is_from_a_run(item)]
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    return [file for file in files if data_suffix(file) in _SUFFIXES and not _NOT_DATA.match(file.name)]


def _in_folder(folder: Path) -> dict[str, list[Path]]:
    splits = _by_split(_data_files(folder))
    for child in sorted(folder.iterdir()):
        split = SPLIT_OF_WORD.get(child.name.lower())
        if split and child.is_dir():
            for file in _data_files(child):
                splits.setdefault(split, []).append(file)
    if not splits and (folder / "data").is_dir():  # A clone of a Hugging Face data set.
        return _in_folder(folder / "data")
    if not splits:
        raise UserError(f"The folder {folder} holds no data files. Put train and dev files there, such as train.jsonl.")
    first, *others = (file for files in splits.values() for file in files)
    is_named_for_split = first.name.lower().partition(".")[0] in SPLIT_OF_WORD
    if not others and first.parent == folder and not is_named_for_split:
        return {UNSPLIT: [first]}
    for files in splits.values():
        _refuse_copies(folder, files)
    return splits


def _refuse_copies(folder: Path, files: list[Path]) -> None:
    """Files that differ only in their suffix, such as train.csv and train.json, would give each row twice."""
    stems = [file.with_name(Path(file.name.removesuffix(".gz")).stem) for file in files]
    copies = [file.name for file, stem in zip(files, stems, strict=True) if stems.count(stem) > 1]
    if copies:
        raise UserError(
            f"The folder {folder} has what may be the same rows in several forms: {quoted(copies)}. "
            f"Keep one, or choose with a glob such as '{folder}/*{Path(copies[0]).suffix}'."
        )
