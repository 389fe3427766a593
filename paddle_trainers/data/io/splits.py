"""Which files make up train, dev and test."""

import glob
import re
from pathlib import Path

from paddle_trainers.console import notice
from paddle_trainers.data.io.files import data_suffix
from paddle_trainers.data.io.records import quoted
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.run_files import is_from_a_run

UNSPLIT = "data"
_SPLIT_OF_WORD = {
    "train": "train",
    "training": "train",
    "dev": "dev",
    "validation": "dev",
    "valid": "dev",
    "val": "dev",
    "eval": "dev",
    "test": "test",
    "testing": "test",
}
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".xlsx", ".txt", "")
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|notice|dataset_infos?|dataset_dict)(\.|$)", re.IGNORECASE)


def find_splits(location: str | None) -> dict[str, list[Path]]:
    """Files by split. One file, or several whose names say nothing, come under the key UNSPLIT."""
    if not location:
        raise UserError("Set dataset_name_or_path to a data file, a glob, or a folder with train and dev files.")
    path = Path(location).expanduser()
    if path.is_dir():
        return _in_folder(path)
    if path.exists():
        return {UNSPLIT: [path]}
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    files = [match for match in matches if match.is_file() and not _NOT_DATA.match(match.name)]
    files = [file for file in files if not is_from_a_run(file)] or files  # unless the glob is after just those
    if not files:
        siblings = [item.name for item in path.parent.iterdir()] if path.parent.is_dir() else []
        raise UserError(
            f"No data file or folder matches {location!r}.{nearest(path.name, siblings)} "
            "Give a local file, a glob, or a folder with train and dev files."
        )
    splits = _by_split(files)
    if len(splits) > 1 and UNSPLIT not in splits:
        return splits
    return {UNSPLIT: files}


def assign_unsplit(found: dict[str, list[Path]], split: str) -> dict[str, list[Path]]:
    """Files whose names say no split serve as `split`, unless others have that name."""
    found = dict(found)
    files = found.pop(UNSPLIT)
    if split not in found and (not found or len(files) == 1):
        return {split: files, **found}
    notice(f"not read, since their names say no split: {quoted(file.name for file in files)}")
    return found


def _split_of(path: Path) -> str:
    """The split that a name such as `dev.json`, `train-00001-of-00004.parquet` or `e2e_test.csv` belongs to."""
    words = re.findall("[a-z]+", path.name.lower())
    named = [_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD]
    if named:
        return named[0] if words[0] in _SPLIT_OF_WORD else named[-1]
    folder_words = re.findall("[a-z]+", path.parent.name.lower())
    if len(folder_words) == 1:
        return _SPLIT_OF_WORD.get(folder_words[0], UNSPLIT)
    return UNSPLIT


def _by_split(files: list[Path]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_of(file), []).append(file)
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
        split = _SPLIT_OF_WORD.get(child.name.lower())
        if split and child.is_dir():
            for file in _data_files(child):
                splits.setdefault(split, []).append(file)
    if not splits and (folder / "data").is_dir():  # A clone of a Hugging Face data set.
        return _in_folder(folder / "data")
    if not splits:
        raise UserError(f"The folder {folder} holds no data files. Put train and dev files there, such as train.jsonl.")
    first, *others = (file for files in splits.values() for file in files)
    is_named_for_split = first.name.lower().partition(".")[0] in _SPLIT_OF_WORD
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
