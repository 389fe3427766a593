"""What delimited text and spreadsheets share: finding the header, and naming the cells below it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from paddle_trainers.console import notice
from paddle_trainers.data.io.cells import cell_value
from paddle_trainers.data.io.records import BadRows, SourceRow, column_name, place
from paddle_trainers.errors import UserError

HEADER_SEARCH_ROWS = 50
_LONGEST_NAME = 200
_LONGEST_USUAL_NAME = 40
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|合计|总计|合計):?", re.IGNORECASE)
_AMOUNT = re.compile(r"\W*\d[\d\W]*")


@dataclass(frozen=True)
class Header:
    index: int
    cells: Sequence[str]
    known: int
    """How many of its cells are names that the caller looks for."""
    regular: bool
    """Whether it has several short cells, and the rows below have as many."""

    @property
    def rank(self) -> tuple[int, bool, int]:
        """Higher for a more convincing header."""
        named_columns = sum(1 for cell in self.cells if cell)
        return self.known, self.regular, named_columns


def find_header(rows: Sequence[Sequence[str]], known: Collection[str]) -> Header | None:
    """The row with the most known names; without any, the first that is as wide as most. Titles lie above it."""
    widths = {}  # For each row that is not blank, how many of its cells are filled,
    hits = {}  # and how many are known names.
    for index, row in enumerate(rows):
        width = sum(1 for cell in row if cell.strip())
        if width:
            names = {column_name(cell) for cell in row if len(cell) < _LONGEST_NAME}
            widths[index] = width + _heads_an_index(row, rows[index + 1 : index + 2])
            hits[index] = len(names.intersection(known))
    if not widths:
        return None

    usual_width = Counter(reversed(widths.values())).most_common(1)[0][0]
    first_wide = next(index for index, width in widths.items() if width >= usual_width)
    most_known = max(hits, key=lambda index: hits[index])
    # One known word below a full row is a value, such as the answer "text".
    heads_one_column = most_known < first_wide and len(rows[most_known]) == 1 and usual_width == 1
    is_header = hits[most_known] > 1 or (hits[most_known] == 1 and heads_one_column)
    index = most_known if is_header else first_wide

    cells = rows[index]
    lengths_below = {len(rows[other]) for other in widths if other > index}
    short_names = all(len(cell) <= _LONGEST_USUAL_NAME for cell in cells)
    regular = widths[index] > 1 and short_names and lengths_below == {len(cells)}
    return Header(index, cells, hits[index], regular)


def _heads_an_index(row: Sequence[str], next_rows: Sequence[Sequence[str]]) -> bool:
    """pandas writes the rows' numbers under an empty first cell, which then counts as filled."""
    return not row[0].strip() and any(len(below) == len(row) and below[0].isdecimal() for below in next_rows)


def name_cells(
    path: Path, header: Sequence[str], rows: Iterable[tuple[int, list[str]]], unit: str, bad: BadRows
) -> Iterator[SourceRow]:
    """The numbered rows below a header. Blank rows, repeats of the header, fences and unnamed index columns go."""
    names = [column_name(cell) for cell in header]
    while not names[-1]:
        names.pop()
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{path} has {count} columns named {name[:60]!r}. Rename all but one.")
    skipped = (list(header), ["```"])
    last_row: tuple[int, list[str]] = (0, [])
    for number, cells in rows:
        if _all_blank(cells) or cells in skipped:
            continue
        last_row = (number, cells)
        if _all_blank(cells[len(names) :]):
            fields = {name: cell_value(cell) for name, cell in zip(names, cells, strict=False) if name}
            yield SourceRow(fields, path, number, unit)
        elif unit == "line":
            reason = f"{len(cells)} cells under a header of {len(names)}; a cell that holds the delimiter needs quotes"
            bad.add(place(path, number, unit), reason)
        else:
            bad.add(place(path, number, unit), "a cell lies right of the last header")
    number, cells = last_row
    if _looks_like_totals(cells):
        notice(f"{place(path, number, unit)} looks like a row of totals, and is read as data. Delete it if it is one.")


def _looks_like_totals(cells: list[str]) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip()]
    return len(filled) > 1 and bool(_TOTAL.fullmatch(filled[0])) and all(map(_AMOUNT.fullmatch, filled[1:]))


def _all_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)
