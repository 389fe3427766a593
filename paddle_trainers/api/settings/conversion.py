"""Converts what a flag or a config file gives to the type of a key, with pydantic."""

import enum
import json
import re
import types
import typing
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, TypeAdapter

_DESCRIPTIONS: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}
_LONGEST_SHOWN = 200
_RULES = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
# A comma that starts another NAME=VALUE. Any other comma belongs to a value.
_NEXT_PAIR = re.compile(r",\s*(?=\w[\w.-]*=)")


class Words(list[str]):
    """What follows a flag on the command line."""


def convert(value: object, hint: object) -> object:
    """The value as the hinted type. Raises ValueError with the end of a sentence: "must be a number, not 'x'"."""
    kind = base_type(hint)
    is_optional = type(None) in typing.get_args(hint)
    if is_optional and kind in (int, float, bool) and value in (["None"], ["null"]):
        return None
    if has_several_forms(hint) and isinstance(value, list | dict):
        return value[0] if isinstance(value, Words) and len(value) == 1 else value.copy()
    try:
        plain = _from_words(value, kind) if isinstance(value, Words) else value
        adapter: TypeAdapter[object] = TypeAdapter(typing.cast(type, _lenient(hint)), config=_RULES)
        return adapter.validate_python(plain)
    except (ValueError, OverflowError, RecursionError):
        shown = repr(" ".join(value) if isinstance(value, Words) else value)
        if len(shown) > _LONGEST_SHOWN:
            shown = f"{shown[:_LONGEST_SHOWN]}..."
        raise ValueError(f"must be {_DESCRIPTIONS[kind]}, not {shown}") from None


def base_type(hint: object) -> object:
    """bool, int, float, str, list or dict. An enum of PaddleNLP's is given as text."""
    hint = _without_none(hint)
    if _is_enum(hint):
        return str
    return typing.get_origin(hint) or hint


def _without_none(hint: object) -> object:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return typing.get_args(hint)[0]
    return hint


def has_several_forms(hint: object) -> bool:
    """Text, or else a list or an object, which the key's own check looks into."""
    return {list, dict} <= {typing.get_origin(form) for form in typing.get_args(hint)}


def _is_enum(hint: object) -> bool:
    return isinstance(hint, enum.EnumMeta)


def _from_words(words: Words, kind: object) -> object:
    """What a config file would hold in place of these words."""
    if kind in (list, dict) and len(words) == 1 and words[0].lstrip().startswith(("[", "{")):
        return json.loads(words[0])
    if kind is list:
        return list(words)
    if kind is dict:
        pairs = [pair for word in words for pair in _NEXT_PAIR.split(word)]
        return dict(pair.split("=", 1) for pair in pairs)
    if kind is bool and not words:
        return True
    (word,) = words
    return word


def _lenient(hint: object) -> object:
    """The type that pydantic is asked for: the hint, with the forms that people write and that pydantic refuses."""
    hint = _without_none(hint)
    if hint is Any:
        return Annotated[Any, BeforeValidator(_json_if_it_is)]
    if _is_enum(hint):
        return Annotated[str, BeforeValidator(_no_for_false)]
    if hint in (int, float):
        return Annotated[hint, BeforeValidator(_number)]
    container = typing.get_origin(hint)
    if container is None:
        return hint
    of_lenient_items = types.GenericAlias(container, tuple(_lenient(item) for item in typing.get_args(hint)))
    if container is list:
        return Annotated[of_lenient_items, BeforeValidator(_as_list)]
    return of_lenient_items


def _number(value: object) -> object:
    """Reads text as Python does, so that 1e3 and 1_000 are whole numbers."""
    if isinstance(value, bool):
        raise ValueError("true and false are not numbers")
    if isinstance(value, str):
        value = int(value) if value.isdecimal() else float(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _no_for_false(value: object) -> object:
    """A tool that reads YAML 1.1 and writes it again turns a bare `no` into false."""
    return "no" if value is False else value


def _json_if_it_is(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return value
