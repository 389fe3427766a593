"""Excel workbooks: which sheet holds the table, and its rows."""

import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from paddle_trainers.data.io.compression import ByteStream, check_expansion, check_repeats
from paddle_trainers.data.io.headers import HEADER_SEARCH_ROWS, Header, find_header, name_cells
from paddle_trainers.data.io.records import BadRows, ReadOptions, SourceRow, quoted
from paddle_trainers.data.io.sheets import SheetRow, sheet_rows
from paddle_trainers.errors import UserError

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

MAX_SHEETS = 500
_XML_ALLOWANCE = 4 * 2**20  # XML is far slower to parse than the text of other formats.


class _Table(NamedTuple):
    sheet: "ReadOnlyWorksheet"
    header: Header
    columns: list[int]  # those of the header's cells


def read_workbook(
    path: Path, stream: ByteStream, known: Collection[str], options: ReadOptions, bad: BadRows
) -> Iterator[SourceRow]:
    """The rows of the sheet that the options name, or else of the one sheet that holds data."""
    import openpyxl

    title = options.sheet
    # openpyxl warns about styles and extensions, which do not bear on the values.
    warnings.filterwarnings("ignore", module=r"openpyxl\.")
    _check_archive(path, stream)
    with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)) as book:
        sheets = [sheet for sheet in book.worksheets if title in (None, sheet.title)]
        if not sheets:
            raise UserError(f"{path} has no sheet {title!r}. Set data_sheet to one of {quoted(book.sheetnames)}.")
        tables = _tables(path, sheets, known)
        if len(tables) > 1:
            titles = quoted(table.sheet.title for table in tables)
            raise UserError(f"{path} has data in several sheets: {titles}. Set data_sheet to the one to read.")
        for table in tables:
            rows = _within_limits(path, _rows_below_header(path, table, options.as_released))
            yield from name_cells(path, table.header.cells, rows, "row", bad)


def _check_archive(path: Path, stream: ByteStream) -> None:
    """Sheets are counted as the workbook lists them, since many may name one part of the archive."""
    from openpyxl.reader.excel import ExcelReader

    archive = zipfile.ZipFile(stream)
    members = archive.infolist()
    if not any(member.filename.startswith("xl/") for member in members):
        raise UserError(f"{path} is a zip archive, not an xlsx workbook. Unpack it, or save the table as xlsx.")
    packed_bytes = path.stat().st_size
    check_expansion(path, sum(member.file_size for member in members), packed_bytes, _XML_ALLOWANCE)
    reader = ExcelReader(stream, read_only=True, keep_links=False)
    reader.read_manifest()
    reader.read_workbook()
    parts = [relation.target for _, relation in reader.parser.find_sheets()]
    if len(parts) > MAX_SHEETS:
        raise UserError(f"{path} has more sheets than the limit of {MAX_SHEETS}. Save the one with the data by itself.")
    if len(set(parts)) < len(parts):
        raise UserError(f"{path} is damaged: several of its sheets are stored as one. Save it again.")


def _tables(path: Path, sheets: list["ReadOnlyWorksheet"], known: Collection[str]) -> list[_Table]:
    """Sheets with known columns win over the others, and then visible sheets over hidden ones."""
    tables = []
    for sheet in sheets:
        head = [row for _, row in islice(sheet_rows(path, sheet), HEADER_SEARCH_ROWS)]
        columns = sorted({column for row in head for column in row})
        header = find_header([_cells_up_to_last(row, columns) for row in head], known)
        if header:
            tables.append(_Table(sheet, header, columns[: len(header.cells)]))
    tables = [table for table in tables if table.header.known] or tables
    return [table for table in tables if table.sheet.sheet_state == "visible"] or tables


def _cells_up_to_last(row: SheetRow, columns: list[int]) -> list[str]:
    last = max(row)
    return [row.get(column, "") for column in columns if column <= last]


def _rows_below_header(path: Path, table: _Table, as_released: bool) -> Iterator[tuple[int, list[str]]]:
    """A cell for each of the header's, and then any that lie further right."""
    last = table.columns[-1]
    for number, row in islice(sheet_rows(path, table.sheet, as_released), table.header.index + 1, None):
        cells = [row.get(column, "") for column in table.columns]
        yield number, cells + [text for column, text in row.items() if column > last]


def _within_limits(path: Path, rows: Iterable[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    """A workbook stores a repeated text once and an empty cell not at all, so a table's size shows only now."""
    packed_bytes = path.stat().st_size
    all_characters = 0
    all_cells = 0
    for number, cells in rows:
        all_characters += sum(map(len, cells))
        all_cells += len(cells)
        check_repeats(path, all_characters, all_cells, packed_bytes)
        yield number, cells
