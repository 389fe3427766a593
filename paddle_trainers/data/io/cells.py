"""Cells of a table that are more than text."""

import re

from paddle_trainers.data.io.literals import parse_literal
from paddle_trainers.data.io.records import RowError

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_STARTS_AS_TURNS = re.compile(r"""\s*\[\s*\{\s*["']""")


class CellError(str):
    """A cell such as #N/A or #DIV/0!, which is no text of the user's."""


class SpelledTurns(list[object]):
    """The turns of a conversation that a cell spells. A field that can only be text takes `text`."""

    def __init__(self, turns: list[object], text: str) -> None:
        super().__init__(turns)
        self.text = text


def cell_value(text: str) -> str | SpelledTurns:
    """A table has no other way to hold turns than to spell them, so such a cell stands for the list."""
    if not _STARTS_AS_TURNS.match(text):
        return text
    try:
        items = parse_literal(text)
    except RowError:
        return text
    if isinstance(items, list) and all(_is_turn(item) for item in items):
        return SpelledTurns(items, text)
    return text


def _is_turn(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return {"from", "value"} <= item.keys() or ("role" in item and bool({"content", "tool_calls"} & item.keys()))
