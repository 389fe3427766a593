"""How release 0.1.0 read a table's cells. Nothing is trained on them: they only tell the data of its checkpoints."""

import datetime
import re
from collections.abc import Iterator

from paddle_trainers.data.io.cells import SpelledTurns
from paddle_trainers.data.io.date_formats import Moment
from paddle_trainers.data.io.records import SourceRow

_DIGITS_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def released_text(value: float | Moment, code: str) -> str:
    """It applied only plain formats of digits, and rounded a half to even."""
    if not isinstance(value, int | float):
        is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
        return str(value).removesuffix(" 00:00:00") if is_day else str(value)
    digits = _DIGITS_FORMAT.fullmatch(code)
    if not digits:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    grouping, whole, decimals, percent = digits.groups("")
    width = len(whole) + (1 + len(decimals) if decimals else 0)
    separator = "," if grouping else ""
    return f"{value * 100 if percent else value:0{width}{separator}.{len(decimals)}f}{percent}"


def with_turns_as_text(rows: Iterator[SourceRow]) -> Iterator[SourceRow]:
    for row in rows:
        fields = {name: value.text if isinstance(value, SpelledTurns) else value for name, value in row.fields.items()}
        yield row._replace(fields=fields)
