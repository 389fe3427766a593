"""Data that a program holds in memory. Its rows are copied into the cache, and from there read as any file's are.

A copy is named by its content. Settings hold that name in the place of the rows.
"""

import datetime
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias, cast

import numpy as np

from paddle_trainers.config.source_list import SPLITS, holds_weights, is_entry
from paddle_trainers.data.io.cache import file_digest, writing_cache
from paddle_trainers.data.io.hub_datasets import plain_rows
from paddle_trainers.data.io.locations import SplitCopy, split_named
from paddle_trainers.data.io.records import quoted
from paddle_trainers.errors import UserError
from paddle_trainers.storage import cache_folder, sync

if TYPE_CHECKING:
    import datasets
    import pandas

_LOCATION = re.compile(r"(?P<name>the (\w+ )?data in memory) \((?P<digest>[0-9a-f]{16})\)")
_ROWS = '[{"src": "a prompt", "tgt": "its answer"}]'


class Rows(Protocol):
    """A list of dicts, a `datasets.Dataset`, a pandas DataFrame, or any other rows with a length and an index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


# A path or a name on the Hub, rows, a list of sources, or a dict of any of those by split.
Data: TypeAlias = str | os.PathLike[str] | Rows | Mapping[str, object]


def as_location(data: object, split: str = "") -> object:
    """The value of `dataset_name_or_path` that stands for this data, which JSON can hold."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if isinstance(data, Mapping):
        return _location_of_mapping(data, split)
    if isinstance(data, list | tuple) and data and all(map(_is_source, data)):
        return [as_location(source, split) for source in data]
    return _copied(data, f"the {split} data in memory" if split else "the data in memory")


def copy_at(location: str) -> SplitCopy | None:
    """The file of the rows that a location stands for, if they are from memory."""
    found = _LOCATION.fullmatch(location)
    if found is None:
        return None
    copy = SplitCopy(_file_of(found["digest"]))
    if not copy.is_file():
        raise UserError(f"The cache no longer has {location}. Pass the rows again, from Python.")
    copy.original = found["name"]
    return copy


def is_data_frame(data: object) -> bool:
    return hasattr(data, "notna") and hasattr(data, "columns")


def is_table(data: object) -> bool:
    """Whether it is a `datasets.Dataset`."""
    return type(data).__module__ == "datasets.arrow_dataset"


def _is_source(item: object) -> bool:
    return isinstance(item, str | os.PathLike) or (isinstance(item, Mapping) and is_entry(item))


def _location_of_mapping(data: Mapping[object, object], split: str) -> object:
    if holds_weights(data):
        return {str(path): weight for path, weight in data.items()}
    if is_entry(data):
        return {key: as_location(value, split) if key == "path" else value for key, value in data.items()}
    given = {str(name): each for name, each in data.items() if each is not None}
    splits = {split_named(name): each for name, each in given.items()}
    if None in splits or len(splits) < len(given):
        raise UserError(
            f"A dict of data has at most one entry for each of {', '.join(SPLITS)}, and this one has {quoted(given)}. "
            f'Choose its splits, as {{"train": ..., "dev": ...}}, or give rows as a list: {_ROWS}.'
        )
    return {name: as_location(splits[name], name) for name in SPLITS if name in splits}


def _copied(rows: object, name: str) -> str:
    folder = cache_folder("rows")
    with writing_cache(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            written = Path(scratch) / "rows.jsonl"
            with written.open("w", encoding="utf-8", errors="backslashreplace") as stream:
                stream.writelines(_lines(_each_row(rows, name), name))
            if not written.stat().st_size:
                raise UserError(f"There is no row in {name}. Give some, as {_ROWS}.")
            digest = file_digest(written)[:16]
            written.chmod(0o600)  # the program never put these rows where others can read them
            sync(written)
            written.replace(_file_of(digest))
    return f"{name} ({digest})"


def _file_of(digest: str) -> Path:
    return cache_folder("rows") / f"{digest}.jsonl"


def _each_row(rows: object, name: str) -> Iterable[object]:
    if is_data_frame(rows):
        frame = cast("pandas.DataFrame", rows)
        if not frame.columns.is_unique:
            raise UserError(f"Two columns of {name} have one name: {quoted(map(str, frame.columns))}. Rename one.")
        return frame.astype(object).where(frame.notna(), None).to_dict("records")
    if is_table(rows):
        table = cast("datasets.Dataset", rows)
        has_transform = table.format["type"] == "custom"
        return table if has_transform else plain_rows(name, table.with_format(None))
    if not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise UserError(
            f"The data is a {type(rows).__name__}. Give a path, a datasets.Dataset, a DataFrame or a list of rows, as "
            f"{_ROWS}. Make a list of rows that can only be read in order."
        )
    indexed = cast(Sequence[object], rows)
    return (indexed[index] for index in range(len(indexed)))


def _lines(rows: Iterable[object], name: str) -> Iterator[str]:
    for number, row in enumerate(rows, 1):
        try:
            yield json.dumps(row, ensure_ascii=False, default=_as_json) + "\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"In {name}, row {number} holds what no file could ({error}). Correct it.") from error


def _as_json(value: object) -> object:
    """A value that is no data becomes an object, which is refused wherever a text or a number is read."""
    if isinstance(value, np.floating):
        return float(str(value))  # or a float32's 0.1 would be 0.10000000149
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, datetime.date | datetime.time | Decimal | os.PathLike):
        return str(value)
    return {"type": type(value).__name__}
