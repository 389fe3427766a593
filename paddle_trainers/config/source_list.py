"""The forms of `dataset_name_or_path`: one source, several with their weights, or those of each split."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import PurePath

from paddle_trainers.config.checks import require
from paddle_trainers.errors import UserError, nearest

SPLITS = ("train", "dev", "test")
MAX_SOURCES = 1000

_LARGEST_WEIGHT = 1e18
_READING_KEYS = ("columns", "data_format", "data_encoding", "data_sheet")
_ENTRY_KEYS = ("path", "weight", "name", "splits", *_READING_KEYS)
_EXAMPLE = '["data/a", "data/b"], or [{"path": "data/a", "weight": 3}, {"path": "data/b", "weight": 1}]'
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*["{]|\{\s*")')
_NUMBER = r"-?(?:\d+(?:\.\d*)?|\.\d+)(?:e-?\d+)?"
_WEIGHTED = re.compile(rf"(?P<path>.+)=(?P<weight>{_NUMBER})")
_NEXT_WEIGHTED = re.compile(r"(?<=\d),\s*(?!\d+(?:,|$))")
_SAYS_NOTHING = re.compile(r"(train|training|data)?")


@dataclass(frozen=True)
class Source:
    path: str  # a file, a glob, a folder, or a name on the Hugging Face Hub
    weight: float | None = None
    name: str = ""  # for logs and scores. A source that stands alone has none
    splits: Mapping[str, str] = field(default_factory=dict)  # its own names of train, dev and test
    reading: Mapping[str, object] = field(default_factory=dict)  # its own values of the keys that say how to read it
    only_split: str = ""  # the one that it was given for, as in {"train": ..., "dev": ...}


def sources_in(value: object) -> list[Source]:
    """Checked, and named if there are several."""
    if isinstance(value, Mapping) and value and value.keys() <= set(SPLITS) and not holds_weights(value):
        return [source for split, each in value.items() for source in _sources_of_split(split, each)]
    entries = _entries(value)
    if len(entries) > MAX_SOURCES:
        raise UserError(f"dataset_name_or_path has more sources than the limit of {MAX_SOURCES:,}. Join some by globs.")
    sources = [_source(entry, f"source {number} of dataset_name_or_path") for number, entry in enumerate(entries, 1)]
    if sources and all(source.weight == 0 for source in sources):
        raise UserError("Every source of dataset_name_or_path has the weight 0. Give one a weight above 0.")
    return _named(sources) if len(sources) > 1 else [replace(source, name="") for source in sources]


def holds_weights(mapping: Mapping[object, object]) -> bool:
    """Whether it has the form {path: weight}."""
    return all(isinstance(each, Real) or _is_spelled_number(each) for each in mapping.values())


def is_entry(mapping: Mapping[object, object]) -> bool:
    """Whether it describes a source, if with a mistyped key, and is no row of data."""
    strange = [str(key) for key in mapping if key not in _ENTRY_KEYS]
    return bool(mapping) and all("path" in mapping and nearest(key, _ENTRY_KEYS) for key in strange)


def _sources_of_split(split: str, value: object) -> list[Source]:
    return [replace(source, only_split=split) for source in sources_in(value) if source.only_split in ("", split)]


def _entries(value: object) -> Sequence[object]:
    if isinstance(value, str) and not _exists(value):
        if _STARTS_AS_JSON.match(value):
            return _entries(_parsed(value))
        pairs = _NEXT_WEIGHTED.split(value)
        is_meant_as_pairs = len(pairs) > 1 or _exists(value.rpartition("=")[0])  # and not as a folder like year=2024
        if is_meant_as_pairs and all(map(_WEIGHTED.fullmatch, pairs)):
            return pairs
    if value is None or value == "":
        return []
    if isinstance(value, str | os.PathLike):
        return [{"path": value}]
    if isinstance(value, Mapping):
        is_one_entry = any(name in _ENTRY_KEYS and not _is_number(each) for name, each in value.items())
        return [value] if is_one_entry else [{"path": path, "weight": weight} for path, weight in value.items()]
    require("dataset_name_or_path", value, isinstance(value, list | tuple), f"a path, or a list such as {_EXAMPLE}")
    assert isinstance(value, list | tuple)
    return value


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"dataset_name_or_path is not valid JSON ({error}). Write it as {_EXAMPLE}.") from error


def _source(entry: object, where: str) -> Source:
    keys: Mapping = entry if isinstance(entry, Mapping) else _spelled_entry(entry)
    given = {key: value for key, value in keys.items() if value is not None}
    if _is_spelled_number(given.get("weight")):
        given["weight"] = float(given["weight"])
    for key, value in given.items():
        _check_entry_key(key, value, where)
    if "path" not in given:
        raise UserError(f"There is no path in {where}. Write the sources as {_EXAMPLE}.")
    reading = {key: given[key] for key in _READING_KEYS if key in given}
    return Source(str(given["path"]), given.get("weight"), given.get("name", ""), given.get("splits", {}), reading)


def _spelled_entry(entry: object) -> dict[str, object]:
    """A path, or PATH=WEIGHT."""
    weighted = _WEIGHTED.fullmatch(entry) if isinstance(entry, str) and not _exists(entry) else None
    return {"path": weighted["path"], "weight": weighted["weight"]} if weighted else {"path": entry}


def _check_entry_key(key: object, value: object, where: str) -> None:
    if key not in _ENTRY_KEYS:
        raise UserError(
            f"In {where}, {key!r} is not a key of a source.{nearest(str(key), _ENTRY_KEYS)} "
            f"The keys are {', '.join(_ENTRY_KEYS)}."
        )
    subject = f"In {where}, {key}"
    if key == "path":
        is_path = isinstance(value, str | os.PathLike) or type(value) is int
        require(subject, value, is_path and value != "", "a file, a glob, a folder or a name on the Hub")
    elif key == "weight":
        require(subject, value, _is_number(value), "a number of at least 0")
    elif key == "name":
        is_name = isinstance(value, str) and re.fullmatch(r"\w{1,64}", value) is not None
        require(subject, value, is_name, "up to 64 letters, digits and _")
    elif key == "splits":
        fits = isinstance(value, Mapping) and _holds_texts(value) and value.keys() <= set(SPLITS)
        require(subject, value, fits, 'its names of train, dev or test, as {"dev": "test_sft"}')
    elif key == "columns":
        fits = isinstance(value, Mapping) and _holds_texts(value)
        require(subject, value, fits, 'its names of our fields, as {"src": "question"}')
    else:
        require(subject, value, isinstance(value, str), "text")


def _is_number(value: object) -> bool:
    """One that a weight can be."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _LARGEST_WEIGHT


def _is_spelled_number(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(_NUMBER, value) is not None


def _holds_texts(mapping: Mapping[object, object]) -> bool:
    return all(isinstance(part, str) for pair in mapping.items() for part in pair)


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _named(sources: Sequence[Source]) -> list[Source]:
    """By the end of its path, or where those are alike, by more of it."""
    names = [source.name or _name_from(source.path, parts=1) for source in sources]
    counts = Counter(names)
    for index, source in enumerate(sources):
        if counts[names[index]] > 1 and not source.name:
            names[index] = _name_from(source.path, parts=2)
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(
                f"{count} sources of dataset_name_or_path are called {name!r}. Remove any that is given twice, and "
                'name the others, as {"path": ..., "name": ...}.'
            )
    return [replace(source, name=name) for source, name in zip(sources, names, strict=True)]


def _name_from(path: str, parts: int) -> str:
    without_ending = re.sub(r"@[\w./+-]+$|(\.[A-Za-z]+)?(\.gz)?$", "", path, count=1)
    words = [re.sub(r"\W+", "_", part).strip("_") for part in PurePath(without_ending).parts]
    telling = [word for word in words if not _SAYS_NOTHING.fullmatch(word)] or list(filter(None, words))
    return "_".join(telling[-parts:])[-64:] or "data"
