"""What every file reader yields, the limits they keep, and how bad rows are reported."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.sources import SourceSettings
from paddle_trainers.console import printable
from paddle_trainers.data.io.locations import SplitCopy
from paddle_trainers.errors import UserError

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64
BAD_ROWS_SHOWN = 5

_KINDS = {type(None): "null", bool: "true or false", str: "text", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class ReadOptions:
    """The user's word on what cannot always be told from a file's content."""

    format: str = "auto"
    encoding: str | None = None
    sheet: str | None = None
    as_released: bool = False  # see released_cells.py


class ReleasedSettings(DataSettings):
    """Settings under which tables are read as release 0.1.0 read them."""

    def cache_key(self) -> dict[str, object]:
        return {**super().cache_key(), "as_released": True}


def read_options(settings: SourceSettings) -> ReadOptions:
    as_released = isinstance(settings, ReleasedSettings)
    return ReadOptions(settings.data_format, settings.data_encoding, settings.data_sheet, as_released)


class SourceRow(NamedTuple):
    """One row as its file holds it, and where. Field names have been through `column_name`."""

    fields: dict[str, Any]
    path: Path
    line: int
    unit: str = "line"

    @property
    def where(self) -> str:
        return place(self.path, self.line, self.unit)


class RowError(ValueError):
    """What is wrong with one row. Whoever catches it knows the file and the line."""


@dataclass
class BadRows:
    """Counts bad rows and keeps the first few, so that one message can list them."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, where: str, reason: object) -> None:
        self.count += 1
        if len(self.first) < BAD_ROWS_SHOWN:
            self.first.append(printable(f"{where}: {reason}"))

    def listing(self) -> str:
        lines = list(self.first)
        if self.count > len(self.first):
            lines.append(f"and {self.count - len(self.first):,} more")
        return "".join(f"\n  {line}" for line in lines)

    def refuse(self, advice: str = "Correct the file.") -> None:
        if self.count:
            raise UserError(f"The data has {counted(self.count, 'bad row')}:{self.listing()}\n{advice}")


def place(path: Path, line: int, unit: str = "line") -> str:
    return f"{path}, {'row' if isinstance(path, SplitCopy) else unit} {line}"


def counted(count: int, noun: str) -> str:
    plural = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural}"


def quoted(names: Iterable[str], most: int = 30) -> str:
    """Names from a user's file, safe to print and of bounded length."""
    shown = [repr(name[:60]) for name in names]
    if len(shown) > most:
        shown = [*shown[:most], "..."]
    return ", ".join(shown)


def kind_of(value: object) -> str:
    """A parsed value's type, in the words of an error message."""
    if type(value) in _KINDS:
        return _KINDS[type(value)]
    if isinstance(value, (int, float)):
        return "a number"
    return type(value).__name__


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """The form in which names are compared, so that ` Source Text ` is `source_text`."""
    visible = re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFC", header))
    return re.sub(r"[\s_-]+", "_", visible.strip().casefold())


def named_fields(row: object) -> dict[str, Any]:
    """A parsed row under its normalised field names."""
    if not isinstance(row, dict):
        raise RowError(f"a row must be an object with named fields, not {kind_of(row)}")
    fields = {column_name(name): value for name, value in row.items()}
    if len(fields) < len(row):
        raise RowError(f"two of the fields {quoted(row)} differ only in case or spacing")
    return fields


def check_nesting(value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # By identity, since YAML can refer to one list many times.
        containers = {id(item): item for item in level if isinstance(item, (dict, list))}
        if not containers:
            return
        level = []
        for container in containers.values():
            level.extend(container.values() if isinstance(container, dict) else container)
    raise too_deep()


def too_deep() -> RowError:
    return RowError(f"lists and objects are nested deeper than the limit of {MAX_NESTING} levels")


def too_long(where: str) -> UserError:
    return UserError(f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")
