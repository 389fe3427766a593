"""A record's values as text or as lists, with an error that names the field."""

import datetime
import math
from decimal import Decimal
from typing import Any

from paddle_trainers.data.io.binary_tables import CellError
from paddle_trainers.data.io.encodings import check_text
from paddle_trainers.data.io.json_rows import Written, parse_json
from paddle_trainers.data.io.records import RowError, kind_of


def is_blank(value: Any) -> bool:
    """Whether a value says nothing: null, white space, an empty list, or the NaN that pandas writes for a gap."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, name: str) -> str:
    """Text as it is; numbers, dates and truth values as the file spells them."""
    if type(value) is str:
        check_text(value, f"field {name!r}")
        return value
    if isinstance(value, CellError):
        raise RowError(f"field {name!r} is the spreadsheet error {value}")
    if isinstance(value, Written):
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


def as_structure(value: Any, name: str) -> Any:
    """A list or an object, which tables and ShareGPT hold as JSON inside a string."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except RowError as error:
        raise RowError(f"field {name!r}: {error}") from error


def as_list(value: Any, name: str) -> list[Any]:
    value = as_structure(value, name)
    if not isinstance(value, list):
        raise RowError(f"field {name!r} " + ("is missing" if value is None else f"is {kind_of(value)}, not a list"))
    return value


def as_references(value: Any, name: str = "references") -> list[str] | None:
    """A list of texts, such a list as JSON in a cell, or one text."""
    if is_blank(value):
        return None
    if isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith(('["', "['", "[]"))):
        return [as_text(item, name) for item in as_list(value, name)] or None
    return [as_text(value, name)]
