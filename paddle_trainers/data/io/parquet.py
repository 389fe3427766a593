"""Parquet files."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_trainers.data.io.compression import ByteStream, check_expansion, check_repeats
from paddle_trainers.data.io.records import (
    MAX_ROW_CHARACTERS,
    BadRows,
    RowError,
    SourceRow,
    check_nesting,
    named_fields,
    place,
    quoted,
    too_long,
)
from paddle_trainers.errors import UserError

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet


def read_parquet(path: Path, stream: ByteStream, bad: BadRows) -> Iterator[SourceRow]:
    number = 0
    for batch in _batches(path, stream):
        for index, row in enumerate(_python_rows(batch)):
            number += 1
            if batch.nbytes > MAX_ROW_CHARACTERS and batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                raise too_long(place(path, number, "row"))
            if all(value is None for value in row.values()):
                continue
            try:
                check_nesting(row)
                fields = {name: _without_nulls(value) for name, value in named_fields(row).items()}
                yield SourceRow(fields, path, number, "row")
            except RowError as error:
                bad.add(place(path, number, "row"), error)


def _batches(path: Path, stream: ByteStream) -> Iterator["pyarrow.RecordBatch"]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    packed_bytes = path.stat().st_size
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    check_expansion(path, sum(group.total_byte_size for group in groups), packed_bytes)
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    check_repeats(path, 0, max(values, table.metadata.num_rows), packed_bytes)
    names = table.schema_arrow.names
    if len(set(names)) < len(names):
        raise UserError(f"{path} has two columns of one name: {quoted(names)}. Rename one.")
    unpacked_bytes = 0
    for batch in table.iter_batches(batch_size=_rows_at_once(groups), use_threads=False):
        # A dictionary-coded column stores a repeated value once, so its size shows only now.
        unpacked_bytes += batch.nbytes
        check_repeats(path, unpacked_bytes, 0, packed_bytes)
        yield batch


def _rows_at_once(groups: list["pyarrow.parquet.RowGroupMetaData"]) -> int:
    """Few where the data is mostly air, since each row may then repeat one huge value."""
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    airy = [chunk for chunk in chunks if chunk.total_uncompressed_size > 20 * chunk.total_compressed_size]
    return 1 if any(chunk.total_uncompressed_size > MAX_ROW_CHARACTERS for chunk in airy) else 64


def _python_rows(batch: "pyarrow.RecordBatch") -> list[dict[str, object]]:
    import pyarrow

    columns = []
    for column in batch.columns:
        if column.type == pyarrow.float32():  # Widening it directly would turn 0.1 into 0.10000000149.
            column = column.cast(pyarrow.string()).cast(pyarrow.float64())
        columns.append(column)
    return pyarrow.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()


def _without_nulls(value: object) -> object:
    """Parquet gives each nested object every field that any of them has."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
