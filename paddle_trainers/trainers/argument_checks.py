"""The mistakes that a program can make as it constructs FinetuneArguments, and that a config's reader would catch."""

import functools
import inspect
import os
import typing
from dataclasses import fields
from typing import TypeVar

import numpy as np

from paddle_trainers.config.foreign_keys import advice_for
from paddle_trainers.config.keys import Settings
from paddle_trainers.config.python_values import as_plain
from paddle_trainers.errors import UserError, nearest

SettingsClass = TypeVar("SettingsClass", bound=type[Settings])

_WANTED = {bool: "True or False", int: "a whole number", float: "a number"}


def explains_keywords(settings: SettingsClass) -> SettingsClass:
    """Makes the dataclass's constructor raise UserError for a keyword that is unknown or missing."""
    construct = settings.__init__
    signature = inspect.signature(construct)
    names = [field.name for field in fields(settings)]

    @functools.wraps(construct)
    def checked(self: Settings, *values: object, **keys: object) -> None:
        for name in keys.keys() - names:
            advice = advice_for(name, names) or nearest(name, names).lstrip()
            raise UserError(f"{name!r} is not a setting of {settings.__name__}. {advice}".rstrip())
        try:
            signature.bind(self, *values, **keys)
        except TypeError as error:
            raise UserError(f"{settings.__name__} cannot be made so: {error}.") from None
        construct(self, *values, **keys)

    settings.__init__ = checked  # type: ignore[assignment,method-assign]
    return settings


def settle_types(settings: Settings, declared_in: type[Settings]) -> None:
    """Makes paths text and one name a list of it, and refuses what is no number where a number belongs.

    It leaves alone the fields that a subclass of `declared_in` adds or declares anew.
    """
    ours = set(fields(declared_in))
    for field in fields(settings):
        value = getattr(settings, field.name, None)
        kind = _kind_of(field.type)
        if field not in ours or value is None or value is field.default:
            continue
        if isinstance(value, os.PathLike | np.generic) or ("key" in field.metadata and kind is list):
            value = as_plain(value)
            is_lone = "key" in field.metadata and kind is list and not isinstance(value, list)
            setattr(settings, field.name, [value] if is_lone else value)
        elif kind in _WANTED and isinstance(value, str | list | tuple | dict):
            raise UserError(f"{field.name} must be {_WANTED[kind]}, not {value!r:.100}.")


def _kind_of(hint: object) -> object:
    """Of a key's first form, without None."""
    forms = typing.get_args(hint)
    first = forms[0] if type(None) in forms else hint
    return typing.get_origin(first) or first
