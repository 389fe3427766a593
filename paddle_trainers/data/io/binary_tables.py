"""Parquet files and Excel workbooks."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from paddle_trainers.data.io.records import (
    MAX_ROW_CHARACTERS,
    BadRows,
    RowError,
    SourceRow,
    check_expansion,
    check_nesting,
    named_fields,
    place,
    quoted,
    too_long,
)
from paddle_trainers.data.io.tables import HEADER_SEARCH_ROWS, find_header, name_cells
from paddle_trainers.errors import UserError

_DIGITS_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


class CellError(str):
    """A cell such as #N/A or #DIV/0!, which is no text of the user's."""


@contextmanager
def _parsing(path: Path, kind: str) -> Iterator[None]:
    """Both libraries meet a damaged file with whatever exception their parser happens to hit."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} is not a readable {kind} file ({str(error)[:200]!r}). Save it again.") from error


def read_parquet(path: Path, stream: IO[bytes], bad: BadRows) -> Iterator[SourceRow]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _parsing(path, "Parquet"):
        table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        sizes = [table.metadata.row_group(index).total_byte_size for index in range(table.num_row_groups)]
        packed_bytes = path.stat().st_size
        check_expansion(path, sum(sizes), packed_bytes)
        if len(set(table.schema_arrow.names)) < len(table.schema_arrow.names):
            raise UserError(f"{path} has two columns of one name: {quoted(table.schema_arrow.names)}. Rename one.")
        number = unpacked_bytes = 0
        for batch in table.iter_batches(batch_size=64, use_threads=False):
            # A dictionary-coded column stores a repeated value once, so its size shows only now.
            unpacked_bytes += batch.nbytes
            check_expansion(path, unpacked_bytes // 10, packed_bytes)
            # Widening a float32 would turn 0.1 into 0.10000000149.
            columns = [c.cast(pa.string()).cast(pa.float64()) if c.type == pa.float32() else c for c in batch.columns]
            for index, row in enumerate(pa.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()):
                number += 1
                if batch.nbytes > MAX_ROW_CHARACTERS and batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                    raise too_long(place(path, number, "row"))
                try:
                    check_nesting(row)
                    if any(value is not None for value in row.values()):
                        fields = {name: _without_nulls(value) for name, value in named_fields(row).items()}
                        yield SourceRow(fields, path, number, "row")
                except RowError as error:
                    bad.add(place(path, number, "row"), error)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each nested object every field that any of them has."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def read_workbook(
    path: Path, stream: IO[bytes], known: Collection[str], sheet: str | None, bad: BadRows
) -> Iterator[SourceRow]:
    import openpyxl

    with _parsing(path, "xlsx"):
        members = zipfile.ZipFile(stream).infolist()
        if not any(member.filename.startswith("xl/") for member in members):
            raise UserError(f"{path} is a zip archive, not an xlsx workbook. Unpack it, or save the table as xlsx.")
        check_expansion(path, sum(member.file_size for member in members), path.stat().st_size)
        # openpyxl warns about styles and extensions, which do not bear on the values.
        warnings.filterwarnings("ignore", module=r"openpyxl\.")
        with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book:
            pages = [page for page in book.worksheets if sheet in (None, page.title)]
            if not pages:
                raise UserError(f"{path} has no sheet {sheet!r}. Set data_sheet to one of {quoted(book.sheetnames)}.")
            headers = [(page, find_header(list(islice(_cells(page), HEADER_SEARCH_ROWS)), known)) for page in pages]
            tables = [(page, header) for page, header in headers if header]
            tables = [(page, header) for page, header in tables if header.known] or tables
            tables = [(page, header) for page, header in tables if page.sheet_state == "visible"] or tables
            if len(tables) > 1:
                titles = quoted(page.title for page, _ in tables)
                raise UserError(f"{path} has data in several sheets: {titles}. Set data_sheet to the one to read.")
            for page, header in tables:
                rows = islice(enumerate(_cells(page), 1), header.index + 1, None)
                yield from name_cells(path, header.cells, rows, "row", bad)


def _cells(page: Any) -> Iterator[list[str]]:
    # Some writers state a wrong size, which would hide rows.
    page.reset_dimensions()
    return ([_shown(cell) for cell in row] for row in page.iter_rows())


def _shown(cell: Any) -> str:
    """A cell as text. Digit formats are applied, since 7 shown as 007 means 007; dates are written in ISO form."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        text = re.sub("_x(00[01][0-9A-F]|005F)_", lambda match: chr(int(match[1], 16)), value)
        return CellError(text) if cell.data_type == "e" else re.sub(r"\r\n?", "\n", text)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if not isinstance(value, (int, float)):
        return str(value)
    if digits := _DIGITS_FORMAT.fullmatch(cell.number_format):
        grouping, whole, decimals, percent = digits.groups("")
        width = len(whole) + (len(decimals) + 1 if decimals else 0)
        return f"{value * 100 if percent else value:0{width}{grouping and ','}.{len(decimals)}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
