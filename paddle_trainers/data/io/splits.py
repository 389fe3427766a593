"""Which files make up train, dev and test."""

import glob
import re
from pathlib import Path

from paddle_trainers.console import notice
from paddle_trainers.data.io.files import data_suffix
from paddle_trainers.data.io.records import quoted
from paddle_trainers.errors import UserError, nearest

UNSPLIT = "data"
_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "validation", "valid", "val", "eval"), "dev"),
    **dict.fromkeys(("test", "testing"), "test"),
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
    if not files:
        siblings = [item.name for item in path.parent.iterdir()] if path.parent.is_dir() else []
        raise UserError(
            f"No data file or folder matches {location!r}.{nearest(path.name, siblings)} "
            "Give a local file, a glob, or a folder with train and dev files."
        )
    splits = _by_split(files)
    return splits if len(splits) > 1 and UNSPLIT not in splits else {UNSPLIT: files}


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
    for name in (path.name, path.parent.name):
        words = re.findall("[a-z]+", name.lower())
        named = [_WORDS[word] for word in words if word in _WORDS]
        if named and (name == path.name or len(words) == 1):
            return named[0] if words[0] in _WORDS else named[-1]
    return UNSPLIT


def _by_split(files: list[Path]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_of(file), []).append(file)
    return splits


def _data_files(folder: Path) -> list[Path]:
    try:
        files = [item for item in sorted(folder.iterdir()) if not item.is_dir()]
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    return [file for file in files if data_suffix(file) in _SUFFIXES and not _NOT_DATA.match(file.name)]


def _in_folder(folder: Path) -> dict[str, list[Path]]:
    splits = _by_split(_data_files(folder))
    for child in sorted(folder.iterdir()):
        if child.is_dir() and child.name.lower() in _WORDS and (files := _data_files(child)):
            splits.setdefault(_WORDS[child.name.lower()], []).extend(files)
    if not splits and (folder / "data").is_dir():  # A clone of a Hugging Face data set.
        return _in_folder(folder / "data")
    if not splits:
        raise UserError(f"The folder {folder} holds no data files. Put train and dev files there, such as train.jsonl.")
    first, *others = (file for files in splits.values() for file in files)
    if not others and first.parent == folder and first.name.lower().partition(".")[0] not in _WORDS:
        return {UNSPLIT: [first]}
    for files in splits.values():
        stems = [file.with_name(Path(file.name.removesuffix(".gz")).stem) for file in files]
        if twins := [file.name for file, stem in zip(files, stems, strict=True) if stems.count(stem) > 1]:
            raise UserError(
                f"The folder {folder} has what may be the same rows in several forms: {quoted(twins)}. "
                f"Keep one, or choose with a glob such as '{folder}/*{Path(twins[0]).suffix}'."
            )
    return splits
