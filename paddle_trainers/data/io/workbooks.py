"""Excel workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_trainers.data.io.compression import ByteStream, check_expansion
from paddle_trainers.data.io.headers import HEADER_SEARCH_ROWS, Header, find_header, name_cells
from paddle_trainers.data.io.records import BadRows, SourceRow, quoted
from paddle_trainers.errors import UserError

if TYPE_CHECKING:
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet

_DIGITS_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_ESCAPED_CHARACTER = re.compile("_x(00[01][0-9A-F]|005F)_")


class CellError(str):
    """A cell such as #N/A or #DIV/0!, which is no text of the user's."""


def read_workbook(
    path: Path, stream: ByteStream, known: Collection[str], title: str | None, bad: BadRows
) -> Iterator[SourceRow]:
    """The rows of the sheet with this title, or else of the one sheet that holds data."""
    import openpyxl

    members = zipfile.ZipFile(stream).infolist()
    if not any(member.filename.startswith("xl/") for member in members):
        raise UserError(f"{path} is a zip archive, not an xlsx workbook. Unpack it, or save the table as xlsx.")
    check_expansion(path, sum(member.file_size for member in members), path.stat().st_size)
    # openpyxl warns about styles and extensions, which do not bear on the values.
    warnings.filterwarnings("ignore", module=r"openpyxl\.")
    with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book:
        sheets = [sheet for sheet in book.worksheets if title in (None, sheet.title)]
        if not sheets:
            raise UserError(f"{path} has no sheet {title!r}. Set data_sheet to one of {quoted(book.sheetnames)}.")
        tables = _sheets_with_data(sheets, known)
        if len(tables) > 1:
            titles = quoted(sheet.title for sheet, _ in tables)
            raise UserError(f"{path} has data in several sheets: {titles}. Set data_sheet to the one to read.")
        for sheet, header in tables:
            below_header = islice(enumerate(_rows(sheet), 1), header.index + 1, None)
            yield from name_cells(path, header.cells, below_header, "row", bad)


def _sheets_with_data(sheets: list["Worksheet"], known: Collection[str]) -> list[tuple["Worksheet", Header]]:
    """Sheets with known columns win over the others, and then visible sheets over hidden ones."""
    tables = []
    for sheet in sheets:
        header = find_header(list(islice(_rows(sheet), HEADER_SEARCH_ROWS)), known)
        if header:
            tables.append((sheet, header))
    tables = [(sheet, header) for sheet, header in tables if header.known] or tables
    return [(sheet, header) for sheet, header in tables if sheet.sheet_state == "visible"] or tables


def _rows(sheet: "Worksheet") -> Iterator[list[str]]:
    # Some writers state a wrong size, which would hide rows.
    sheet.reset_dimensions()
    for row in sheet.iter_rows():
        yield [_cell_text(cell) for cell in row]


def _cell_text(cell: "Cell") -> str:
    """A cell as text. Dates are written in ISO form."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        text = _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), value)
        return CellError(text) if cell.data_type == "e" else re.sub(r"\r\n?", "\n", text)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, (int, float)):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _number_text(value: float, number_format: str) -> str:
    """Digit formats are applied, since 7 shown as 007 means 007."""
    digits = _DIGITS_FORMAT.fullmatch(number_format)
    if not digits:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    grouping, whole, decimals, percent = digits.groups("")
    if percent:
        value *= 100
    width = len(whole)
    if decimals:
        width += 1 + len(decimals)
    separator = "," if grouping else ""
    return f"{value:0{width}{separator}.{len(decimals)}f}{percent}"
