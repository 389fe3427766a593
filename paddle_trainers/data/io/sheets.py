"""One sheet of a workbook as text, in time that grows with its cells and not with the gaps between them."""

import datetime
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_trainers.data.io.cells import CellError
from paddle_trainers.data.io.date_formats import date_text
from paddle_trainers.data.io.number_formats import number_text
from paddle_trainers.data.io.records import MAX_ROW_CHARACTERS, place, too_long
from paddle_trainers.data.io.released_cells import released_text

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

# The text of a row's filled cells, by their column from 1.
SheetRow = dict[int, str]

_ESCAPED_CHARACTER = re.compile("_x(00[01][0-9A-F]|005F)_")
_MERGED_RANGE = re.compile(rb"""mergeCell ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")
_BLOCK_BYTES = 2**20
_LONGEST_MERGE_TAG = 64


def sheet_rows(path: Path, sheet: "ReadOnlyWorksheet", as_released: bool = False) -> Iterator[tuple[int, SheetRow]]:
    """The rows that hold something, with their numbers. A cell that is merged over several rows is in each."""
    merged_down_to = {} if as_released else _merged_cells(sheet)
    spanning: dict[int, tuple[int, str]] = {}  # by column: a merged cell's last row, and its text
    for number, row in _stored_rows(path, sheet, as_released):
        for column, text in row.items():
            if (number, column) in merged_down_to:
                spanning[column] = (merged_down_to[number, column], text)
        spanning = {column: cell for column, cell in spanning.items() if cell[0] >= number}
        yield number, row | {column: text for column, (_, text) in spanning.items()}


def _stored_rows(path: Path, sheet: "ReadOnlyWorksheet", as_released: bool) -> Iterator[tuple[int, SheetRow]]:
    """From the parser below `iter_rows`, which would make up every cell and row before the last one."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book = sheet.parent
    with sheet._get_source() as xml:
        parser = WorkSheetParser(
            xml,
            sheet._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        for number, cells in parser.parse():
            filled = [cell for cell in cells if cell["value"] not in (None, "")]
            if sum(len(cell["value"]) for cell in filled if isinstance(cell["value"], str)) > MAX_ROW_CHARACTERS:
                raise too_long(place(path, number, "row"))
            if filled:
                yield number, {cell["column"]: _cell_text(ReadOnlyCell(sheet, **cell), as_released) for cell in filled}


def _merged_cells(sheet: "ReadOnlyWorksheet") -> dict[tuple[int, int], int]:
    """The last row of each, by its first row and column. The file lists them after the rows."""
    from openpyxl.utils import column_index_from_string

    last_rows = {}
    window = b""
    with sheet._get_source() as xml:
        while block := xml.read(_BLOCK_BYTES):
            window = window[-_LONGEST_MERGE_TAG:] + block
            for letters, first_row, last_row in _MERGED_RANGE.findall(window):
                last_rows[int(first_row), column_index_from_string(letters.decode())] = int(last_row)
    return last_rows


def _cell_text(cell: "ReadOnlyCell", as_released: bool) -> str:
    value = cell.value
    if isinstance(value, str):
        text = _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), value)
        return CellError(text) if cell.data_type == "e" else text.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if as_released:
        return released_text(value, cell.number_format)
    if isinstance(value, int | float):
        return number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime | datetime.time | datetime.timedelta):
        return date_text(value, cell.number_format)
    return str(value)
