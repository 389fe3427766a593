"""Lists and objects inside a text: JSON, or what pandas writes into a cell, which is Python's or NumPy's `repr`."""

import ast
import json
import re
import warnings

from paddle_trainers.data.io.json_rows import parse_json
from paddle_trainers.data.io.records import RowError

_TOKEN = re.compile(
    r"""
    (?P<text>'[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*")
    |(?P<number>-?\d+(?:\.\d*)?(?:e[-+]?\d+)?(?![\w.-]))
    |(?P<word>(?:True|False|None|nan)\b)
    |(?P<open>[\[{(]|array\(|np\.\w+\()
    |(?P<close>[\]})])
    |(?P<colon>:)
    |(?P<gap>[\s,]+|dtype=(?:\w+|'[^']*'))
    """,
    re.VERBOSE,
)
_WORDS = {"True": "true", "False": "false", "None": "null", "nan": "null"}
# How JSON writes each pair of brackets. Those of a call, such as NumPy's array(...), it leaves out.
_BRACKETS = {"[": "[]", "(": "[]", "{": "{}"}


def parse_literal(text: str) -> object:
    """The value that the text spells, or RowError. Nothing in it is run."""
    try:
        return parse_json(text)
    except RowError:
        translated = _as_json(text)
        if translated is None:
            raise
    return parse_json(translated)


def _as_json(text: str) -> str | None:
    """None unless it is a `repr`. NumPy puts no commas between items, which Python's parser would join into one."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    pieces = []
    closers: list[str] = []
    after_value = False
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None or (token.lastgroup == "close" and not closers):
            return None
        position = token.end()
        kind = token.lastgroup
        if kind == "gap":
            continue
        if after_value and kind not in ("close", "colon"):
            pieces.append(",")
        after_value = kind not in ("open", "colon")
        if kind == "open":
            brackets = _BRACKETS.get(token[0], "")
            pieces.append(brackets[:1])
            closers.append(brackets[1:])
        else:
            pieces.append(closers.pop() if kind == "close" else _json_token(kind, token[0]))
    return None if closers else "".join(pieces)


def _json_token(kind: str | None, token: str) -> str:
    if kind == "text":
        return json.dumps(_unquoted(token))
    if token.endswith("."):  # NumPy's 1.
        return f"{token}0"
    return _WORDS.get(token, token)


def _unquoted(token: str) -> str:
    if "\\" not in token:
        return token[1:-1]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # An unknown escape stays as it is.
            return ast.literal_eval(token)
    except (SyntaxError, ValueError) as error:
        raise RowError(f"the text {token[:60]!r} has a broken escape; write each backslash twice") from error
