"""CSV, TSV and their kin."""

import csv
import io
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from paddle_trainers.data.io.encodings import check_text, read_lines
from paddle_trainers.data.io.headers import HEADER_SEARCH_ROWS, Header, find_header, name_cells
from paddle_trainers.data.io.records import MAX_ROW_CHARACTERS, BadRows, RowError, SourceRow, place
from paddle_trainers.errors import UserError

DELIMITERS = {"\t": "TSV", ",": "CSV", ";": "CSV with semicolons", "|": "CSV with bars"}


class Dialect(NamedTuple):
    delimiter: str
    header: Header


def find_dialect(head: str, known: Collection[str]) -> Dialect | None:
    """The delimiter under which the start of a file has the most convincing header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    dialects = []
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(head.replace("\0", "")), delimiter=delimiter, skipinitialspace=True)
        header = find_header(list(islice(reader, HEADER_SEARCH_ROWS)), known)
        if header:
            dialects.append(Dialect(delimiter, header))
    # A single column is read as CSV, so that a comma outside quotes is reported.
    return max(dialects, key=lambda dialect: (dialect.header.rank, dialect.delimiter == ","), default=None)


def read_delimited(path: Path, encoding: str, dialect: Dialect, bad: BadRows) -> Iterator[SourceRow]:
    lines = _LineFeed(path, read_lines(path, encoding))
    reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=True)
    for _ in range(dialect.header.index + 1):
        lines.start_row()
        header = next(reader)
    # "src, tgt" says that the writer puts a space after each delimiter.
    spaces = "".join(lines.taken).count(f"{dialect.delimiter} ")
    spaced = len(header) > 1 and spaces >= len(header) - 1
    rows = _numbered_rows(path, lines, dialect.delimiter, spaced, len(header), bad)
    return name_cells(path, header, rows, "line", bad)


class _LineFeed:
    """Feeds the csv module, and can take back the lines that an unclosed quote swallowed."""

    def __init__(self, path: Path, lines: Iterator[str]) -> None:
        self._path = path
        self._lines = lines
        self._returned: deque[str] = deque()
        self.taken: list[str] = []  # The lines of the current row.
        self.number = 0  # That of the last line taken.
        self._row_characters = 0
        self._spare_characters = 2 * MAX_ROW_CHARACTERS  # How much more may be taken back. Each row adds its own.

    def __iter__(self) -> "_LineFeed":
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._lines)
        self.taken.append(line)
        self.number += 1
        self._row_characters += len(line)
        if self._row_characters > MAX_ROW_CHARACTERS + 1:
            raise csv.Error(f"the row runs on past the limit of {MAX_ROW_CHARACTERS:,} characters")
        return line

    def start_row(self) -> None:
        self._spare_characters += 4 * self._row_characters
        self._row_characters = 0
        self.taken.clear()

    def keep_first(self) -> str:
        """The current row's first line. The others will be fed again."""
        first, *others = self.taken
        self._returned.extendleft(reversed(others))
        self.number -= len(others)
        self._spare_characters -= self._row_characters
        self._row_characters = len(first)
        if self._spare_characters < 0:
            raise UserError(
                f"{place(self._path, self.number)}: so many quotes are not closed that the rest cannot be read. "
                "Put quotes around each cell that holds one, and write the inner ones twice."
            )
        return first


def _numbered_rows(
    path: Path, lines: _LineFeed, delimiter: str, spaced: bool, width: int, bad: BadRows
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        lines.start_row()
        number = lines.number + 1
        try:
            cells = _next_row(reader, lines, delimiter, width)
            if cells is None:
                return
            check_text("".join(cells))
        except RowError as error:
            bad.add(place(path, number), error)
        else:
            yield number, cells


def _next_row(reader: Iterator[list[str]], lines: _LineFeed, delimiter: str, width: int) -> list[str] | None:
    """Many programs write TSV with no quoting at all, so there a stray quote is just text."""
    is_tsv = delimiter == "\t"
    try:
        cells = next(reader, None)
    except csv.Error as error:
        cells = lines.keep_first().rstrip("\n").split(delimiter)
        if is_tsv and len(cells) == width:
            return cells
        raise RowError(f"a quote is not closed, or one inside a cell is not doubled ({error})") from error
    joins_lines = is_tsv and width > 1 and len(lines.taken) > 1
    if joins_lines and all(line.count("\t") == width - 1 for line in lines.taken):
        raise RowError(f"a quote joins {len(lines.taken)} lines that each look like a row; quote the cells")
    return cells
