"""JSON Lines, and JSON arrays of any size, read a row at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from paddle_trainers.data.io.encodings import check_text, open_text, read_lines
from paddle_trainers.data.io.records import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    BadRows,
    RowError,
    SourceRow,
    check_nesting,
    named_fields,
    place,
    too_deep,
    too_long,
)
from paddle_trainers.errors import UserError

_BLOCK = 2**18
_WRAPPER_REACH = 200
_HEAD_LINES = 50
# Comments, and the fence around text copied from a chat or a README. Neither can start a JSON value.
_REMARKS = ("//", "#", "```")
_FILLER = re.compile(r"(?:[\s\ufeff\x1a]+|(?://|#|```)[^\n]*)*")
_JSON_START = re.compile(r"""(\[\s*)?\{\s*["'}]|\[\s*\]\s*$""")
_SCALAR_FIELD = r'"[^"]*"\s*:\s*(?:"[^"\\]*"|[\w.+-]+)\s*,\s*'
# The start of {"version": 1, "data": [{...
_WRAPPER = re.compile(rf'\{{\s*(?:{_SCALAR_FIELD})*"(?:data|rows|records|examples|items)"\s*:\s*(?=\[\s*\{{)')


class SpelledFloat(float):
    """A number that remembers its spelling, so that a target of 1.50 is not trained as 1.5."""

    text: str

    def __new__(cls, text: str) -> "SpelledFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


def _unique_fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen = set()
        for name, _ in pairs:
            if name in seen:
                raise RowError(f"field {name[:60]!r} is given twice")
            seen.add(name)
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_fields, parse_float=SpelledFloat, strict=False)
# Only finds where a value ends, so it refuses nothing that `parse_json` can blame on one row.
_LENIENT = json.JSONDecoder(strict=False, parse_int=str)


def parse_json(text: str) -> object:
    """One JSON value within the limits, or RowError."""
    check_text(text)
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise RowError(f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})") from error
    except RecursionError:
        raise too_deep() from None
    except RowError:
        raise
    except ValueError as error:
        raise RowError("a number has too many digits; put it in quotes") from error
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    return value


def _past_filler(text: str, start: int = 0) -> int:
    filler = _FILLER.match(text, start)
    return filler.end() if filler else start


def looks_like_json(head: str) -> bool:
    """By its start; or by most of its lines, since the first one may be broken."""
    lines = [line for line in head.split("\n", _HEAD_LINES)[:_HEAD_LINES] if line.strip()]
    objects = sum(line.startswith('{"') for line in lines)
    return bool(_JSON_START.match(head, _past_filler(head))) or 2 * objects > len(lines)


def is_json_lines(head: str) -> bool:
    """Whether each row has a line of its own, as opposed to an array or indented objects."""
    head = head[_past_filler(head) :]
    lines = [line.rstrip() for line in head.split("\n", _HEAD_LINES) if line.strip()]
    first = lines[0] if lines else ""
    second = lines[1] if len(lines) > 1 else ""
    if first.startswith("[") or first.endswith("["):
        return False
    if second.startswith("{"):
        return True
    if _WRAPPER.match(head):
        return False
    opens_longer_object = first.startswith("{") and not first.rstrip(",").endswith("}")
    return not opens_longer_object


def read_json_lines(path: Path, encoding: str, bad: BadRows) -> Iterator[SourceRow]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        text = line.strip()
        if text and not text.startswith(_REMARKS):
            try:
                yield SourceRow(named_fields(parse_json(text.removesuffix(","))), path, number)
            except RowError as error:
                bad.add(place(path, number), error)


def read_json_document(path: Path, encoding: str, bad: BadRows) -> Iterator[SourceRow]:
    """An array of rows, an object that wraps one, or objects one after another."""
    with open_text(path, encoding) as stream:
        document = _DocumentReader(path, stream)
        for item, (line, text) in enumerate(document.rows(), 1):
            unit = f"item {item}, line"
            try:
                yield SourceRow(named_fields(parse_json(text)), path, line, unit)
            except RowError as error:
                bad.add(place(path, line, unit), error)


class _DocumentReader:
    """Cuts a JSON document into rows while holding only a window of it. Broken syntax ends the reading."""

    def __init__(self, path: Path, stream: IO[str]) -> None:
        self._path = path
        self._stream = stream
        self._window = ""
        self._at = 0  # The position in the window,
        self._line = 1  # and its line in the file.

    def rows(self) -> Iterator[tuple[int, str]]:
        """Each row's first line and its text."""
        self._peek()
        while len(self._window) - self._at < _WRAPPER_REACH and self._extend():
            pass
        wrapper = _WRAPPER.match(self._window, self._at)
        if wrapper:
            self._advance(wrapper.end())
            yield from self._array()
            self._finish_wrapper()
        while sign := self._peek():
            if sign == "[":
                yield from self._array()
            else:
                yield self._value()

    def _finish_wrapper(self) -> None:
        """Skip the fields that follow the rows. With a made-up start, they parse as an object."""
        self._peek()
        self._window = '{"":0' + self._window[self._at :]
        self._at = 0
        self._value()
        if self._peek():
            raise self._broken("more follows the object that holds the rows")

    def _array(self) -> Iterator[tuple[int, str]]:
        self._advance(self._at + 1)
        while self._peek() != "]":
            yield self._value()
            sign = self._peek()
            if sign == ",":
                self._advance(self._at + 1)
            elif not sign:
                raise self._broken("the file ends before the closing ']'")
            elif sign != "]":
                raise self._broken("expected ',' or ']'")
        self._advance(self._at + 1)

    def _value(self) -> tuple[int, str]:
        while True:
            try:
                end = _LENIENT.raw_decode(self._window, self._at)[1]
            except RecursionError:
                raise self._broken(str(too_deep())) from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 12
                if unfinished and len(self._window) - self._at > MAX_ROW_CHARACTERS:
                    raise too_long(place(self._path, self._line)) from None
                if unfinished and self._extend():
                    continue
                self._advance(error.pos)
                raise self._broken(error.msg.removesuffix(" at")) from error
            if end - self._at > MAX_ROW_CHARACTERS:
                raise too_long(place(self._path, self._line))
            if end < len(self._window) or not self._extend():
                line = self._line
                text = self._window[self._at : end]
                self._advance(end)
                return line, text

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            end = _past_filler(self._window, self._at)
            # The window may stop inside a remark, so its last line is kept until more has been read.
            self._advance(max(self._at, self._window.rfind("\n", self._at, end)))
            if end - self._at > MAX_ROW_CHARACTERS:
                raise too_long(place(self._path, self._line))
            if end + len("```") < len(self._window) or not self._extend():
                self._advance(end)
                return self._window[end : end + 1]

    def _advance(self, position: int) -> None:
        self._line += self._window.count("\n", self._at, position)
        self._at = position

    def _extend(self) -> bool:
        """Read another block into the window; False at the end of the file."""
        block = self._stream.read(_BLOCK)
        if block:
            self._window = self._window[self._at :] + block
            self._at = 0
        return bool(block)

    def _broken(self, reason: str) -> UserError:
        return UserError(
            f"{place(self._path, self._line)}: not valid JSON ({reason}). Correct it: the rest cannot be read."
        )
