"""Files to rows. The format is told from the content; the name only settles what the content leaves open."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from gzip import GzipFile
from pathlib import Path

from paddle_trainers.data.io.compression import EXPANSION_ALLOWANCE, GZIP_MAGIC, ByteStream, open_bytes
from paddle_trainers.data.io.delimited import DELIMITERS, Dialect, find_dialect, read_delimited
from paddle_trainers.data.io.encodings import check_text, detect_encoding, open_text, read_lines
from paddle_trainers.data.io.json_rows import is_json_lines, looks_like_json, read_json_document, read_json_lines
from paddle_trainers.data.io.locations import SplitCopy
from paddle_trainers.data.io.parquet import read_parquet
from paddle_trainers.data.io.records import BadRows, ReadOptions, RowError, SourceRow, column_name, place
from paddle_trainers.data.io.released_cells import with_turns_as_text
from paddle_trainers.data.io.workbooks import read_workbook
from paddle_trainers.errors import UserError

PLAIN_TEXT = "plain text"
_HEAD_CHARACTERS = 2**17
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_BINARY = {b"PAR1": "Parquet", b"PK\x03\x04": "xlsx"}
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password. Save it as plain .xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    GZIP_MAGIC: "compressed twice. Unpack it",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file. Save it as Parquet",
    b"%PDF-": "a PDF. Save its text as a text file",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run: git lfs pull",
}


@dataclass
class RowSource:
    """The rows of one file, to be iterated once, and how the file is being read."""

    format: str
    encoding: str | None
    rows: Iterator[SourceRow]

    def __iter__(self) -> Iterator[SourceRow]:
        return self.rows

    @property
    def description(self) -> str:
        if self.encoding in (None, "utf-8"):
            return self.format
        return f"{self.format} in {self.encoding}"


def read_records(
    path: str | Path, known: Collection[str] = (), options: ReadOptions | None = None, bad: BadRows | None = None
) -> RowSource:
    """Open a data file of any supported format. A line of plain text is a row with the one field `text`.

    `known` are the column names that the caller looks for, which mark a table's header. Rows that cannot be parsed
    go to `bad`; without it they raise one UserError after the last good row.
    """
    path = Path(path) if isinstance(path, str) else path  # a SplitCopy keeps its name
    check_is_file(path)
    known_names = {column_name(name) for name in known}
    problems = BadRows() if bad is None else bad
    source = _open(path, known_names, options or ReadOptions(), problems)
    if options and options.as_released:
        source.rows = with_turns_as_text(source.rows)
    if bad is None:
        source.rows = _then_refuse(source.rows, problems)
    return source


def check_is_file(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file in it.")
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save the data to a file.")


def data_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _then_refuse(rows: Iterator[SourceRow], bad: BadRows) -> Iterator[SourceRow]:
    yield from rows
    bad.refuse()


def _open(path: Path, known: set[str], options: ReadOptions, bad: BadRows) -> RowSource:
    if isinstance(path, SplitCopy):  # which is ours, whatever the settings say of the user's files
        return RowSource("JSON Lines", None, read_json_lines(path, "utf-8", bad))
    start = _first_bytes(path)
    for magic, kind in _BINARY.items():
        if start.startswith(magic):
            return RowSource(kind, None, _read_binary(path, kind, known, options, bad))
    for magic, problem in _UNREADABLE.items():
        if start.startswith(magic):
            raise UserError(f"{path} is {problem}.")
    if start[257:263] in (b"ustar\0", b"ustar "):
        raise UserError(f"{path} is a tar archive. Unpack it, and name the file or folder inside.")
    encoding = options.encoding or detect_encoding(path, advice="Set data_encoding, or save the file as UTF-8")
    return _open_text_format(path, encoding, known, options.format, bad)


def _first_bytes(path: Path) -> bytes:
    with open_bytes(path) as stream:
        start = stream.read(512)
        if isinstance(stream, GzipFile):
            # Unpacking is far quicker than parsing, so a bomb is met here, in a fraction of a second.
            while stream.tell() < 2 * EXPANSION_ALLOWANCE and stream.read(2**20):
                pass
    return start


def _first_lines(path: Path, encoding: str) -> str:
    with open_text(path, encoding) as stream:
        head = stream.read(_HEAD_CHARACTERS).lstrip("\ufeff")
        has_more = bool(stream.read(1))
    if has_more and "\n" in head.strip():
        return head.rpartition("\n")[0]
    return head


def _open_text_format(path: Path, encoding: str, known: set[str], data_format: str, bad: BadRows) -> RowSource:
    head = _first_lines(path, encoding)
    suffix = data_suffix(path)
    if data_format == "auto" and looks_like_json(head):
        data_format = "json"
    dialect = find_dialect(head, known) if data_format in ("auto", "csv") else None
    if dialect:
        header = dialect.header
        has_known_columns = header.known > 1 or (header.known == 1 and header.regular)
        if data_format == "csv" or has_known_columns or suffix in (".csv", ".tsv"):
            return RowSource(DELIMITERS[dialect.delimiter], encoding, read_delimited(path, encoding, dialect, bad))
        if header.regular and not _is_prose(head, dialect) and suffix not in _JSON_SUFFIXES:
            raise UserError(
                f"{path} reads both as plain text and as a table with the columns {list(header.cells)[:30]}. "
                'Set data_format to text, or name the columns: columns={"src": ..., "tgt": ...}.'
            )
    if data_format == "json" or (data_format == "auto" and suffix in _JSON_SUFFIXES):
        if is_json_lines(head):
            return RowSource("JSON Lines", encoding, read_json_lines(path, encoding, bad))
        return RowSource("JSON array", encoding, read_json_document(path, encoding, bad))
    if data_format == "auto" and suffix in (".parquet", ".xlsx"):
        raise UserError(f"{path} is not the {suffix} file that its name says. Save or download it again.")
    return RowSource(PLAIN_TEXT, encoding, _read_plain(path, encoding, bad))


def _is_prose(head: str, dialect: Dialect) -> bool:
    """Prose has a space after its commas, and several words between them."""
    cells = dialect.header.cells
    return f"{cells[0]}{dialect.delimiter} " in head and any(" " in cell.strip() for cell in cells)


def _read_binary(path: Path, kind: str, known: set[str], options: ReadOptions, bad: BadRows) -> Iterator[SourceRow]:
    with _open_seekable(path) as stream:
        try:
            if kind == "Parquet":
                yield from read_parquet(path, stream, bad)
            else:
                yield from read_workbook(path, stream, known, options, bad)
        except UserError:
            raise
        except Exception as error:  # Both libraries meet a damaged file with whatever their parser happens to raise.
            raise UserError(f"{path} is not a readable {kind} file ({str(error)[:200]!r}). Save it again.") from error


@contextmanager
def _open_seekable(path: Path) -> Iterator[ByteStream]:
    """Parquet and xlsx are read in jumps, each of which would unpack a gzip file again."""
    with open_bytes(path) as stream:
        if isinstance(stream, GzipFile):
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(stream, unpacked)
                yield unpacked
        else:
            yield stream


def _read_plain(path: Path, encoding: str, bad: BadRows) -> Iterator[SourceRow]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            try:
                check_text(line)
                yield SourceRow({"text": line.rstrip()}, path, number)
            except RowError as error:
                bad.add(place(path, number), error)
