"""From a file's bytes to its text. chardet names the encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import chardet

from paddle_trainers.console import notice
from paddle_trainers.data.io.compression import open_bytes
from paddle_trainers.data.io.records import MAX_ROW_CHARACTERS, RowError, place, quoted, too_long
from paddle_trainers.errors import UserError

# What editors and spreadsheets write. Of the rest, UTF-7, HZ and ISO-2022 would claim some valid UTF-8, and the
# DOS, Mac and ISO code pages some Windows-1252.
_UNICODE = ("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_WINDOWS = ("cp874", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257")
_EAST_ASIAN = ("gb18030", "big5", "cp932", "euc-jp", "cp949")
# Without ISO-8859-9, which is a part of Windows-1254, chardet takes much Turkish for Icelandic.
_CANDIDATES = (*_UNICODE, *_WINDOWS, *_EAST_ASIAN, "iso-8859-9")
_SUPERSETS = {"ascii": "utf-8", "iso-8859-9": "windows-1254"}
# chardet gives these two names only to a file with a byte-order mark.
_CERTAIN = ("utf-8", "utf-16", "utf-32")
_GB18030_MARK = "\ufeff".encode("gb18030")  # The one byte-order mark that chardet does not know.

_BLOCK_BYTES = 2**20
_CONTEXT_BYTES = 16  # chardet needs whole words, but more than that drowns them in English and JSON.
_UTF16_CONTEXT_BYTES = 2048  # Where there are zero bytes, their pattern is the evidence.
_LONG_ASCII_RUN = re.compile(rb"[\x00-\x7f]{%d,}" % (2 * _CONTEXT_BYTES))
_SURROGATE = re.compile("[\ud800-\udfff]")


def _mark_broken_bytes(error: UnicodeError) -> tuple[str, int]:
    """Like `surrogateescape`, which gives up on the bytes below 128 that a broken UTF-16 character has."""
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return "\udcff", error.end


_MARK_BROKEN_BYTES = "paddle_trainers.mark_broken_bytes"
codecs.register_error(_MARK_BROKEN_BYTES, _mark_broken_bytes)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Text whose lines all end in LF. Bytes that do not decode become a surrogate, which `check_text` finds."""
    with open_bytes(path) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding=encoding, errors=_MARK_BROKEN_BYTES)
        except UnicodeError as error:
            raise UserError(f"{path} is not valid {encoding} ({error}). Save it as UTF-8.") from error


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Lines with their ends, and without the marks that saving or joining files leaves at their edges."""
    with open_text(path, encoding) as stream:
        number = 0
        while line := stream.readline(MAX_ROW_CHARACTERS + 2):
            number += 1
            if len(line) > MAX_ROW_CHARACTERS + 1:
                raise too_long(place(path, number))
            yield line.lstrip("\ufeff").rstrip("\x1a")


def check_text(text: str, what: str = "the row") -> None:
    if not text.isascii() and _SURROGATE.search(text):
        raise RowError(
            f"{what} has a broken character: half of a \\u pair, or a byte from another encoding "
            "(retype it; data_encoding sets the whole file's)"
        )


def detect_encoding(path: Path, advice: str = "Save it as UTF-8") -> str:
    """The encoding that chardet finds. A guess is named in a notice, which ends with `advice`."""
    sample = _sample(path)
    if sample.startswith(_GB18030_MARK):
        return "gb18030"
    detected = chardet.detect(sample, include_encodings=_CANDIDATES, prefer_superset=False)["encoding"]
    if detected is None:
        raise UserError(f"{path} is not text, gzip, Parquet or xlsx. Save it in one of these forms.")
    encoding = _SUPERSETS.get(detected.lower(), detected.lower())
    if encoding not in _CERTAIN:
        _refuse_damaged_utf8(path, sample, advice)
        words = [word[:20] for word in sample.decode(encoding, "replace").split() if not word.isascii()]
        example = f", which gives {quoted(words, 3)}" if words else ""
        notice(f"{path} is read as {encoding}{example}. Is that guess wrong? {advice}.")
    return encoding


def _sample(path: Path) -> bytes:
    """The file's first bytes that are not ASCII, wherever they are, each with the text around it.

    chardet scores only the first 16 KB that it is given, and in a large file those may be all ASCII.
    """
    sample = b""
    with open_bytes(path) as stream:
        while len(sample) < chardet.DEFAULT_MAX_BYTES and (block := stream.read(_BLOCK_BYTES)):
            if block.isascii():  # Far quicker than the regular expression.
                block = _without_middle(block)
            sample = _LONG_ASCII_RUN.sub(lambda run: _without_middle(run[0]), sample + block)
    if sample.isascii() and b"\0" not in sample:  # Zero bytes may be UTF-16.
        return b""
    if sample[:2].isalnum():  # chardet would take a text that starts with "BMW" for a bitmap, or "MZ" for a program.
        return b"  " + sample
    return sample


def _without_middle(run: bytes) -> bytes:
    """The two ends of a run of ASCII. A multiple of 4 bytes goes, which keeps UTF-16 and UTF-32 in step."""
    kept = _UTF16_CONTEXT_BYTES if b"\0" in run else _CONTEXT_BYTES
    if len(run) <= 2 * kept:
        return run
    return run[: kept + len(run) % 4] + run[-kept:]


def _refuse_damaged_utf8(path: Path, sample: bytes, advice: str) -> None:
    """One stray byte makes chardet rule out UTF-8, and any other encoding would garble all the rest of the file."""
    words = [word.decode("utf-8", _MARK_BROKEN_BYTES) for word in sample.split() if not word.isascii()]
    intact = [word for word in words if not _SURROGATE.search(word)]
    if not sample.startswith(codecs.BOM_UTF8) and 2 * len(intact) < max(len(words), 1):
        return
    for number, line in enumerate(read_lines(path, "utf-8"), 1):
        if _SURROGATE.search(line):
            raise UserError(
                f"{place(path, number)} has bytes that are not UTF-8, though other text in the file is. "
                f"Retype the broken characters. Is the whole file in another encoding? {advice}."
            )
