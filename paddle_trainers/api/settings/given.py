"""From the values that a user gave, in a file, as flags or as keywords, to values of their keys' types."""

import os
import shlex
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from paddle_trainers.api.settings.config_file import read_config
from paddle_trainers.api.settings.conversion import Words, base_type, convert, has_several_forms
from paddle_trainers.config.foreign_keys import advice_for
from paddle_trainers.config.keys import Settings
from paddle_trainers.config.python_values import as_plain
from paddle_trainers.console import printable
from paddle_trainers.errors import UserError, nearest

KEYWORDS = "the call"


class GivenValue(NamedTuple):
    value: object  # Words, or what a config file holds
    source: str  # where it was given, for messages

    @property
    def wins(self) -> bool:
        """Whether it is a flag or a keyword, which wins over a file."""
        return isinstance(self.value, Words) or self.source == KEYWORDS


def given_in(source: str, values: Mapping[str, object]) -> dict[str, GivenValue]:
    return {name: GivenValue(value, source) for name, value in values.items()}


def given_keywords(keys: Mapping[str, object]) -> dict[str, GivenValue]:
    return {name: GivenValue(as_plain(value), KEYWORDS) for name, value in keys.items()}


def path_or_keys(config: object) -> tuple[str | None, dict[str, object]]:
    """A function's `config`, which is a file's path, a dict of keys, or None."""
    if isinstance(config, str | os.PathLike):
        return os.fspath(config), {}
    if not isinstance(config, Mapping | None):
        raise UserError(f"config is a {type(config).__name__}. Give a config file's path, or keys as keywords.")
    return None, dict(config or {})


def typed_value(name: str, given: GivenValue, hint: object) -> object:
    try:
        return convert(given.value, hint)
    except ValueError as error:
        raise UserError(f"In {given.source}, {name} {error}.") from None


def typed_values(settings: type[Settings], given: Mapping[str, GivenValue]) -> dict[str, Any]:
    """Keyword arguments for the class. A null in a file leaves the key at its default."""
    names = [field.name for field in fields(settings)]
    for name, each in given.items():
        if name not in names:
            listing = "The command's --help" if each.source == KEYWORDS else "--help"
            advice = advice_for(name, names) or f"{nearest(name, names)} {listing} lists them all.".lstrip()
            raise UserError(f"In {each.source}, {name[:100]!r} is not a setting. {advice}")
    hints = typing.get_type_hints(settings)
    for name, each in given.items():
        if isinstance(each.value, Words):
            refuse_keys_without_dashes(_extra_words(each.value, hints[name]), names)
    return {name: typed_value(name, each, hints[name]) for name, each in given.items() if each.value is not None}


def refuse_keys_without_dashes(words: Iterable[str], names: Collection[str]) -> None:
    """Messages and docs write a setting as KEY=VALUE, which is no flag."""
    for word in words:
        key, equals, value = word.partition("=")
        name = key.replace("-", "_")
        if equals and name in names:
            flag = printable(f"--{name} {shlex.quote(value)}")
            raise UserError(f"On the command line, write {word!r} as {flag}.")


def _extra_words(words: Words, hint: object) -> list[str]:
    """Those after a flag that are not its value if they have the form KEY=VALUE."""
    kind = base_type(hint)
    if kind is dict or has_several_forms(hint):
        return []
    return words if kind in (bool, int, float) else words[1:]


def config_values(
    path: str,
    settings: type[Settings],
    names: Collection[str],
    translate: Callable[[Mapping[str, GivenValue]], dict[str, GivenValue]] = dict,
) -> dict[str, Any]:
    """The typed values of these keys in a config file, whose other keys are left to `translate`."""
    given = translate(given_in(path, read_config(path)))
    return typed_values(settings, {name: each for name, each in given.items() if name in names})
