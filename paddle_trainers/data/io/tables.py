"""Delimited text, and what it shares with spreadsheets: finding the header, and naming the cells below it."""

import csv
import io
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from paddle_trainers.data.io.encodings import check_text, read_lines
from paddle_trainers.data.io.records import MAX_ROW_CHARACTERS, BadRows, RowError, SourceRow, column_name, place
from paddle_trainers.errors import UserError

DELIMITERS = {"\t": "TSV", ",": "CSV", ";": "CSV with semicolons", "|": "CSV with bars"}
HEADER_SEARCH_ROWS = 50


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
        return self.known, self.regular, sum(map(bool, self.cells))


def find_header(rows: Sequence[Sequence[str]], known: Collection[str]) -> Header | None:
    """The row with the most known names; without any, the first that is as wide as most. Titles lie above it."""
    filled = {index: count for index, row in enumerate(rows) if (count := sum(bool(cell.strip()) for cell in row))}
    if not filled:
        return None
    hits = {index: len({column_name(cell) for cell in rows[index] if len(cell) < 200} & {*known}) for index in filled}
    usual = Counter(reversed(filled.values())).most_common(1)[0][0]
    wide = next(index for index, count in filled.items() if count >= usual)
    best = max(filled, key=lambda index: hits[index])
    # One known word below a full row is a value, such as the answer "text".
    index = best if hits[best] > 1 or (hits[best] and best < wide and len(rows[best]) == 1 and usual == 1) else wide
    cells = rows[index]
    below = [len(rows[other]) for other in filled if other > index]
    regular = filled[index] > 1 and max(map(len, cells)) <= 40 and bool(below) and set(below) == {len(cells)}
    return Header(index, cells, hits[index], regular)


def find_dialect(head: str, known: Collection[str]) -> tuple[str, Header] | None:
    """The delimiter under which the start of a file has the most convincing header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    found = []
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(head.replace("\0", "")), delimiter=delimiter, skipinitialspace=True)
        if header := find_header(list(islice(reader, HEADER_SEARCH_ROWS)), known):
            found.append((delimiter, header))
    # A single column is read as CSV, so that a comma outside quotes is reported.
    return max(found, key=lambda pair: (pair[1].rank, pair[0] == ","), default=None)


def name_cells(
    path: Path, header: Sequence[str], rows: Iterable[tuple[int, Sequence[Any]]], unit: str, bad: BadRows
) -> Iterator[SourceRow]:
    """Records from the rows below a header. Blank rows, repeats of the header, fences and unnamed index columns go."""
    names = [column_name(cell) for cell in header]
    while not names[-1]:
        names.pop()
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise UserError(f"{path} has {count} columns named {name[:60]!r}. Rename all but one.")
    for number, cells in rows:
        if not any(str(cell).strip() for cell in cells) or list(cells) in (list(header), ["```"]):
            continue
        if any(str(cell).strip() for cell in cells[len(names) :]):
            reason = f"{len(cells)} cells under a header of {len(names)}; a cell that holds the delimiter needs quotes"
            bad.add(place(path, number, unit), reason if unit == "line" else "a cell lies right of the last header")
        else:
            yield SourceRow({name: cell for name, cell in zip(names, cells, strict=False) if name}, path, number, unit)


def read_delimited(path: Path, encoding: str, delimiter: str, header: Header, bad: BadRows) -> Iterator[SourceRow]:
    lines = _Lines(read_lines(path, encoding))
    above = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for _ in range(header.index + 1):
        lines.taken.clear()
        cells = next(above)
    # "src, tgt" says that the writer puts a space after each delimiter.
    spaced = "".join(lines.taken).count(f"{delimiter} ") >= len(cells) - 1 > 0
    return name_cells(path, cells, _rows(path, lines, delimiter, spaced, len(cells), bad), "line", bad)


class _Lines:
    """Feeds the csv module, and can take back the lines that an unclosed quote swallowed."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self._returned = lines, deque[str]()
        self.taken: list[str] = []
        self.number = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.taken.append(self._returned.popleft() if self._returned else next(self._lines))
        self.number += 1
        return self.taken[-1]

    def keep_first(self) -> str:
        self._returned.extendleft(reversed(self.taken[1:]))
        self.number -= len(self.taken) - 1
        return self.taken[0]


def _rows(
    path: Path, lines: _Lines, delimiter: str, spaced: bool, width: int, bad: BadRows
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        lines.taken.clear()
        number = lines.number + 1
        try:
            try:
                cells = next(reader, None)
            except csv.Error as error:
                # Many programs write TSV with no quoting at all, so there a stray quote is just text.
                cells = lines.keep_first().rstrip("\n").split(delimiter)
                if delimiter != "\t" or len(cells) != width:
                    raise RowError(f"a quote is not closed, or one inside a cell is not doubled ({error})") from error
            else:
                several = delimiter == "\t" and width > 1 and len(lines.taken) > 1
                if several and all(line.count("\t") == width - 1 for line in lines.taken):
                    raise RowError(f"a quote joins {len(lines.taken)} lines that each look like a row; quote the cells")
            if cells is None:
                return
            check_text("".join(cells))
        except RowError as error:
            bad.add(place(path, number), error)
        else:
            yield number, cells
