"""What a source's path stands for: something on this machine, or a data set on the Hugging Face Hub."""

import glob
import os
import re
from pathlib import Path, PosixPath
from typing import NamedTuple

from paddle_trainers.errors import nearest

DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".xlsx", ".txt")
SPLIT_OF_WORD = {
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

_SUBSET = r"(:(?P<subset>\w[\w.+-]*))?"
_ON_HUB = re.compile(rf"(?P<path>\w[\w.-]*/\w[\w.-]*){_SUBSET}(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?", re.ASCII)
_IN_FOLDER = re.compile(rf"(?P<path>.+?){_SUBSET}")


class DatasetName(NamedTuple):
    """A data set that the `datasets` library reads: `org/name:subset@revision`, or `folder:subset`."""

    path: str
    subset: str | None = None
    revision: str | None = None
    is_local: bool = False

    def __str__(self) -> str:
        subset = f":{self.subset}" if self.subset else ""
        revision = f"@{self.revision}" if self.revision else ""
        return self.path + subset + revision


class SplitCopy(PosixPath):
    """Our copy of a data set's split, a row to a line. In an f-string, and so in messages, it is what it copies."""

    original = ""

    def __format__(self, spec: str) -> str:
        return format(self.original or str(self), spec)


def dataset_name(location: str) -> DatasetName | None:
    """For a location that is no file or folder: the data set that it has the form of, if any."""
    if os.path.exists(os.path.expanduser(location)):
        return None
    in_folder = _IN_FOLDER.fullmatch(location)
    if in_folder and os.path.isdir(os.path.expanduser(in_folder["path"])):
        return DatasetName(os.path.expanduser(in_folder["path"]), in_folder["subset"], is_local=True)
    on_hub = _ON_HUB.fullmatch(location)
    if on_hub is None or (location.lower().endswith((*DATA_SUFFIXES, ".gz")) and not on_hub["revision"]):
        return None
    return DatasetName(on_hub["path"], on_hub["subset"], on_hub["revision"])


def split_named(name: str) -> str | None:
    """train, dev or test, for a name such as `validation` or `train_sft`."""
    words = re.findall("[a-z]+", name.lower())
    named = [SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD]
    if not named:
        return None
    return named[0] if words[0] in SPLIT_OF_WORD else named[-1]


def nearest_path(path: Path) -> str:
    """As `nearest`, among the neighbours of a path that does not exist, or else the same name in other folders."""
    if os.path.isdir(path.parent):
        return nearest(path.name, [item.name for item in path.parent.glob("*")])
    return nearest(str(path), map(str, path.parent.parent.glob(f"*/{glob.escape(path.name)}")))
