"""From a file's bytes to its text: gzip, and the encodings that editors and spreadsheets write."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from paddle_trainers.data.io.records import MAX_ROW_CHARACTERS, RowError, check_expansion, place, too_long
from paddle_trainers.errors import UserError

_BLOCK = 2**20
_SAMPLE_BYTES = 200_000
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
    "\ufeff".encode("gb18030"): "gb18030",
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_FOREIGN_RUN = re.compile(r"[^\x00-\x7f]+")
_WESTERN_MARKS = "\xa0‘’‚“”„«»‹›–—…•·°€£¥¢§©®™±×÷½¼¾²³µ¿¡ºª´\xad"


class _Gunzip(gzip.GzipFile):
    """Stops at the expansion limit, measured against the bytes consumed so far so that a bomb fails early."""

    def __init__(self, path: Path, packed: IO[bytes]) -> None:
        super().__init__(fileobj=packed)
        self._path, self._packed = path, packed

    def _checked(self, data: bytes) -> bytes:
        check_expansion(self._path, self.tell(), self._packed.tell())
        return data

    def read(self, size: int | None = -1) -> bytes:
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's content, unpacked if it is gzip."""
    try:
        with path.open("rb") as stream:
            yield _Gunzip(path, stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged or incomplete gzip file ({error}). Copy it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Text whose lines all end in LF. A stray byte becomes a surrogate, which `check_text` finds in its row."""
    with open_bytes(path) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")
        except UnicodeError as error:
            raise UserError(
                f"{path} is not valid {encoding} ({error}). It may be cut short; otherwise save it as UTF-8."
            ) from error


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Lines with their ends, and without the marks that saving or joining files leaves at their edges."""
    with open_text(path, encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS + 1:
                raise too_long(place(path, number))
            yield line.lstrip("\ufeff").rstrip("\x1a")


def check_text(text: str, what: str = "the row") -> None:
    if not text.isascii() and _SURROGATE.search(text):
        raise RowError(
            f"{what} has a broken character: half of a \\u pair, or a byte from another encoding "
            "(data_encoding sets the file's)"
        )


def detect_encoding(path: Path, advice: str = "Set data_encoding") -> str:
    """A byte-order mark decides; then UTF-8; then GB18030 or Windows-1252, if just one of them reads as language."""
    with open_bytes(path) as stream:
        head = stream.read(4096)
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 50 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > len(head) / 500 + 1:
        raise UserError(f"{path} is not text, gzip, Parquet or xlsx. Save it in one of these forms.")

    lines = _foreign_lines(path)
    # A few stray bytes do not make a UTF-8 file something else: their rows are reported as bad.
    if 2 * sum(_decoded(line, "utf-8") is not None for line in lines) >= len(lines):
        return "utf-8"
    sample = b"\n".join(lines)
    readings = {"gb18030": _reads_as_chinese, "windows-1252": _reads_as_western}
    sensible = [name for name, test in readings.items() if (text := _decoded(sample, name)) and test(text)]
    if len(sensible) == 1:
        return sensible[0]
    if sensible:
        raise UserError(
            f"The encoding of {path} is ambiguous: it reads both as gb18030 and as windows-1252. "
            f"{advice} to the right one, or save the file as UTF-8."
        )
    raise UserError(
        f"The encoding of {path} is not UTF-8, UTF-16, GB18030 or Windows-1252. "
        f"{advice} (such as big5, shift_jis or windows-1251), or save the file as UTF-8."
    )


def _foreign_lines(path: Path) -> list[bytes]:
    """The first lines that are not plain ASCII, wherever in the file they are."""
    lines: list[bytes] = []
    size = 0
    with open_bytes(path) as stream:
        while size < _SAMPLE_BYTES and (block := stream.read(_BLOCK)):
            block += stream.readline(_BLOCK)
            if block.isascii():
                continue
            if not block.endswith(b"\n") and stream.peek(1):
                # The block stops inside a very long line. No multi-byte character holds a byte below "0".
                block = block.rstrip(bytes(range(0x30, 0x100))) or block
            for line in block.splitlines():
                if size < _SAMPLE_BYTES and not line.isascii():
                    lines.append(line)
                    size += len(line)
    return lines


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def _reads_as_chinese(text: str) -> bool:
    """Other encodings, read as GB18030, give rare characters, kana, or single characters inside Latin words."""
    text = re.sub(r"(?<=[a-z])[\u4e00-\u9fff](?=[a-z])", "\ue000", text[:_SAMPLE_BYTES])
    codes = [character.encode("gb18030") for character in "".join(_FOREIGN_RUN.findall(text))]
    hanzi = [code for code in codes if len(code) == 2 and 0xB0 <= code[0] <= 0xF7 and code[1] >= 0xA1]
    if len(hanzi) >= 20 and max(hanzi)[0] <= 0xC8:  # Korean's EUC-KR uses just these lead bytes.
        return False
    signs = [code for code in codes if len(code) == 4 or code[0] in b"\xa1\xa2\xa3\xa6\xa7\xa8"]
    return len(hanzi) + len(signs) >= 0.6 * len(codes)


def _reads_as_western(text: str) -> bool:
    """Accented letters come one or two at a time in Latin words; other encodings give long runs and odd signs."""
    runs = list(_FOREIGN_RUN.finditer(text, 0, _SAMPLE_BYTES))

    def natural(run: re.Match[str]) -> bool:
        letters = [character for character in run[0] if character not in _WESTERN_MARKS]
        before, after = text[run.start() - 1 : run.start()], text[run.end() : run.end() + 1]
        if not letters:
            return len(set(run[0])) == 1 or any(mark in run[0] for mark in "\xa0‘’“”«»–—…€")
        in_word = before.isalpha() or after.isalpha()
        return "".join(letters).isalpha() and (len(letters) <= 3 if in_word else len(run[0]) == 1)

    return sum(map(natural, runs)) >= 0.85 * len(runs)
