"""A row's values as text or as lists, with an error that names the field."""

import datetime
import math
from decimal import Decimal
from typing import Any

from paddle_trainers.data.io.cells import CellError, SpelledTurns
from paddle_trainers.data.io.encodings import check_text
from paddle_trainers.data.io.json_rows import SpelledFloat
from paddle_trainers.data.io.literals import parse_literal
from paddle_trainers.data.io.records import RowError, kind_of


def is_blank(value: object) -> bool:
    """Whether a value says nothing: null, white space, an empty list, or the NaN that pandas writes for a gap."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value == []


def as_text(value: object, name: str) -> str:
    """Text as it is; numbers, dates and truth values as the file spells them."""
    if type(value) is str:
        check_text(value, f"field {name!r}")
        return value
    if isinstance(value, CellError):
        raise RowError(f"field {name!r} is the spreadsheet error {value}")
    if isinstance(value, SpelledFloat | SpelledTurns):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and not math.isfinite(value):
        raise RowError(f"field {name!r} is {value}, not text")
    if isinstance(value, (int, float, Decimal, datetime.date, datetime.time)):
        return str(value)
    if isinstance(value, bytes):
        return as_text(value.decode("utf-8", "surrogateescape"), name)
    if value is None:
        raise RowError(f"field {name!r} is missing or null")
    raise RowError(f"field {name!r} must be text, not {kind_of(value)}")


def as_structure(value: object, name: str) -> object:
    """A list or an object, which tables and ShareGPT spell inside a string."""
    if not isinstance(value, str):
        return value
    try:
        return parse_literal(value)
    except RowError as error:
        raise RowError(f"field {name!r}: {error}") from error


def as_list(value: object, name: str) -> list[Any]:
    structure = as_structure(value, name)
    if structure is None:
        raise RowError(f"field {name!r} is missing")
    if not isinstance(structure, list):
        raise RowError(f"field {name!r} is {kind_of(structure)}, not a list")
    return structure


def as_references(value: object, name: str = "references") -> list[str] | None:
    """All acceptable answers of a row: a list of texts, such a list spelled in a cell, or one text."""
    if is_blank(value):
        return None
    if isinstance(value, SpelledTurns):
        return [value.text]
    is_list = isinstance(value, list) or (isinstance(value, str) and _spells_a_list(value))
    items = as_list(value, name) if is_list else [value]
    return [as_text(item, name) for item in items] or None


def _spells_a_list(text: str) -> bool:
    """What starts as a list of texts counts even if it is broken, so that it is reported. "[1] See above" is text."""
    text = text.lstrip()
    if text.startswith(('["', "['", "[]")):
        return True
    if not text.startswith("["):
        return False
    try:
        items = as_list(text, "references")
    except RowError:
        return False
    return not any(isinstance(item, (list, dict)) for item in items)
