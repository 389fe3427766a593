"""What every file reader yields, the limits they keep, and how bad rows are reported."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import printable
from paddle_trainers.errors import UserError

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64
MAX_EXPANSION = 200
EXPANSION_ALLOWANCE = 64 * 2**20
BAD_ROWS_SHOWN = 5


@dataclass(frozen=True)
class ReadOptions:
    """The user's word on what cannot always be told from a file's content."""

    format: str = "auto"
    encoding: str | None = None
    sheet: str | None = None


def read_options(settings: DataSettings) -> ReadOptions:
    return ReadOptions(settings.data_format, settings.data_encoding, settings.data_sheet)


class SourceRow(NamedTuple):
    """One row of a file. Field names have been through `column_name`."""

    fields: dict[str, Any]
    path: Path
    line: int
    unit: str = "line"

    @property
    def where(self) -> str:
        return place(self.path, self.line, self.unit)


Record = SourceRow  # MIGRATE: use SourceRow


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
        rest = [f"and {self.count - len(self.first):,} more"] if self.count > len(self.first) else []
        return "".join(f"\n  {line}" for line in self.first + rest)

    def refuse(self, advice: str = "Correct the file.") -> None:
        if self.count:
            raise UserError(f"The data has {counted(self.count, 'bad row')}:{self.listing()}\n{advice}")


def place(path: Path, line: int, unit: str = "line") -> str:
    return f"{path}, {unit} {line}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(names: Iterable[str], most: int = 30) -> str:
    """Names from a user's file, safe to print and of bounded length."""
    shown = [repr(name[:60]) for name in names]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """The form in which names are compared, so that ` Source Text ` is `source_text`."""
    return re.sub(r"[\s_-]+", "_", re.sub("[\ufeff\u200b]", "", header).strip().casefold())


def too_long(where: str) -> UserError:
    return UserError(f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")


def check_expansion(path: Path, unpacked_bytes: int, packed_bytes: int) -> None:
    """Refuse a compressed file that grows as no real data does. Text packs to between a third and a twentieth."""
    if unpacked_bytes > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * packed_bytes):
        raise UserError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size, which is the limit. "
            "If it is real data, unpack it, or save it as JSON Lines, and use that file."
        )


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # By identity, since YAML can refer to one list many times.
        containers = {id(item): item for item in level if isinstance(item, (dict, list))}.values()
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep()


def too_deep() -> RowError:
    return RowError(f"lists and objects are nested deeper than the limit of {MAX_NESTING} levels")


def named_fields(row: Any) -> dict[str, Any]:
    """A parsed row under its normalised field names."""
    if not isinstance(row, dict):
        raise RowError(f"a row must be an object with named fields, not {kind_of(row)}")
    fields = {column_name(name): value for name, value in row.items()}
    if len(fields) < len(row):
        raise RowError(f"two of the fields {quoted(row)} differ only in case or spacing")
    return fields


def kind_of(value: Any) -> str:
    kinds = {type(None): "null", bool: "true or false", str: "text", list: "a list", dict: "an object"}
    return kinds.get(type(value), "a number" if isinstance(value, (int, float)) else type(value).__name__)
