"""`[CONFIG] [--key value ...]` as the fields of a dataclass. Flags win over the file."""

import enum
import json
import math
import types
import typing
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from typing import Any

from paddle_trainers.cli.config_file import read_config
from paddle_trainers.errors import UserError, nearest

_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class Words(list[str]):
    """What follows a flag on the command line."""


def read_settings(argv: Sequence[str]) -> dict[str, tuple[Any, str]]:
    """Each key's raw value, and where it was given."""
    given: dict[str, tuple[Any, str]] = {}
    if argv and not argv[0].startswith("--"):
        given = {key: (value, argv[0]) for key, value in read_config(argv[0]).items()}
        argv = argv[1:]
    words = None
    for word in argv:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            words = Words([value] if equals else [])
            given[key.replace("-", "_")] = words, "the command line"
        elif words is None:
            raise UserError(f"{word!r} follows no flag. Give one config file, then flags as --key value.")
        else:
            words.append(word)
    return given


def _scalar(value: Any, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).lower()]
    if kind is str and isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise TypeError
    if kind is str:
        return str(value)
    if not math.isfinite(number := float(value)) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)


def _converted(value: Any, kind: Any) -> Any:
    if kind is Any:  # text that reads as JSON stands for that value
        with suppress(ValueError, TypeError):
            return json.loads(value)
        return value
    origin = typing.get_origin(kind) or kind
    if isinstance(value, Words):
        is_json = origin in (list, dict) and len(value) == 1 and value[0].startswith(("[", "{"))
        if is_json or origin is list:
            value = json.loads(value[0]) if is_json else list(value)
        elif origin is dict:
            value = dict(word.split("=", 1) for word in value)
        else:
            (value,) = value or (["true"] if origin is bool else [])
    if origin is list:
        return [_converted(item, typing.get_args(kind)[0]) for item in (value if isinstance(value, list) else [value])]
    if origin is dict:
        return {name: _converted(item, typing.get_args(kind)[1]) for name, item in value.items()}
    return _scalar(value, origin)


def convert(key: str, value: Any, hint: Any, source: str) -> Any:
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    kind = options[0]
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        kind, value = str, "no" if value is False else value  # YAML reads a bare `no` as false
    if type(None) in options and kind in (int, float, bool) and value in (["None"], ["null"]):
        return None
    try:
        return _converted(value, kind)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        shown = " ".join(value) if isinstance(value, Words) else value
        raise UserError(
            f"In {source}, {key} must be {_KINDS[typing.get_origin(kind) or kind]}, not {shown!r}."
        ) from None


def typed_values(cls: Any, given: dict[str, tuple[Any, str]]) -> dict[str, Any]:
    """Keyword arguments for the dataclass. A null in a file leaves the key at its default."""
    hints, names = typing.get_type_hints(cls), [field.name for field in fields(cls)]
    for key, (_, source) in given.items():
        if key not in names:
            raise UserError(f"In {source}, {key!r} is not a setting.{nearest(key, names)} --help lists them all.")
    return {key: convert(key, value, hints[key], source) for key, (value, source) in given.items() if value is not None}


def describe(cls: Any) -> str:
    """A line of help for each field."""
    lines = []
    for field in fields(cls):
        default = "" if field.default in (MISSING, None) else f" [{json.dumps(field.default)}]"
        lines.append(f"  --{field.name}{default}\n      {field.metadata.get('help', '')}")
    return "\n".join(lines)
