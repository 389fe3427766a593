"""How a config key is declared, and what can be asked of the declarations.

A key is one field of a `Settings` dataclass:

    max_negatives: int = key(7, "The most negatives ...", check=at_least(0), tasks=("reranker", "embedding"))

Its flag, its line in --help, its row in docs/reference/keys.md, its place in the data cache's key and its part in the
check of a resumed run all come from that line.
"""

import enum
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache
from typing import Any, ClassVar, TypeVar, cast

from paddle_trainers.config.checks import Check
from paddle_trainers.errors import UserError

Value = TypeVar("Value")
SettingsType = TypeVar("SettingsType", bound="Settings")


class Effect(enum.Flag):
    """What a key bears on, beyond the code that reads it."""

    NONE = 0
    # How files become rows. `inspect` has a flag for it.
    READING = enum.auto()
    # How rows become tokens. `inspect --model` has a flag for it, and so has `generate` if it is a data key.
    TOKENIZING = enum.auto()
    # A data key that stays out of the data cache's key. Every other one is in it, so none can serve stale tokens.
    CACHE_NEUTRAL = enum.auto()
    # A checkpoint resumes after it has changed, with a notice, since the run then differs from an unbroken one.
    # A finished run is then another run's.
    CHANGES_TRAINING = enum.auto()
    # The same weights score otherwise on the same rows after it has changed.
    CHANGES_SCORES = enum.auto()
    # A checkpoint does not resume after it has changed.
    REFUSES_RESUME = enum.auto()
    # `generate` takes its default from the run that it is given.
    FROM_RUN = enum.auto()
    # It steers the search for a text. A run that generates none says that it has no effect.
    SEARCH = enum.auto()
    # A federated client's own affair. Client and server must agree on every other key of the client.
    CLIENT_LOCAL = enum.auto()


@dataclass(frozen=True)
class Key:
    """The declaration of a config key. `key` describes its parts."""

    name: str
    default: object = None
    help: str = ""
    check: Check | None = None
    effects: Effect = Effect.NONE
    tasks: tuple[str, ...] | None = None
    losses: tuple[str, ...] | None = None
    methods: tuple[str, ...] | None = None
    needs: str | None = None
    aliases: tuple[str, ...] = ()
    page: str | None = None
    off_value: object = None

    def is_set(self, source: object) -> bool:
        """Whether `source` has this key, at another value than the default."""
        return getattr(source, self.name, self.default) != self.default

    def asks_for_something(self, source: object) -> bool:
        return self.is_set(source) and getattr(source, self.name) != self.off_value

    def serves_task(self, task: str | None) -> bool:
        return self.tasks is None or task in self.tasks

    def serves_method(self, method: str) -> bool:
        return self.methods is None or method in self.methods


@dataclass(frozen=True)
class KeyGroup:
    """A section of --help and of docs/reference/keys.md."""

    title: str
    keys: list[Key]
    page: str | None = None


def key(
    default: Value,
    help: str,
    *,
    check: Check | None = None,
    effects: Effect = Effect.NONE,
    tasks: tuple[str, ...] | None = None,
    losses: tuple[str, ...] | None = None,
    methods: tuple[str, ...] | None = None,
    needs: str | None = None,
    aliases: tuple[str, ...] = (),
    page: str | None = None,
    off_value: object = None,
) -> Value:
    """Declares a config key, as a field of a `Settings` dataclass.

    Args:
        default: Its value where it is not given.
        help: Its line in --help and in the docs.
        check: Refuses a wrong value. See checks.py.
        effects: What else it bears on.
        tasks: The tasks that read it, if not all do. Setting it for another is an error.
        losses: The same for the values of loss_type.
        methods: The methods of `federate` that read it, if not all do.
        needs: The key that must be on for this one to be set.
        aliases: Other names under which its value may be given.
        page: The page of docs/ that explains it, if that is not the page of its group.
        off_value: A value that turns it off, and that the other tasks therefore accept too.
    """
    declared = Key("", default, help, check, effects, tasks, losses, methods, needs, aliases, page, off_value)
    return cast(Value, _as_field(declared))


def key_like(
    settings: type["Settings"],
    name: str,
    *,
    default: object = MISSING,
    help: str | None = None,
    check: Check | None = None,
    effects: Effect = Effect.NONE,
    tasks: tuple[str, ...] | None = None,
) -> Any:  # noqa: ANN401 (as dataclasses.field, it stands for a value of the annotated type)
    """Another command's key, with its default, help, check and tasks unless they are given, and effects of its own."""
    original = keys_of(settings)[name]
    declared = Key(
        name,
        default=original.default if default is MISSING else default,
        help=help or original.help,
        check=check or original.check,
        effects=effects,
        tasks=tasks or original.tasks,
    )
    return _as_field(declared)


def _as_field(declared: Key) -> object:
    metadata = {"key": declared, "help": declared.help}  # PaddleNLP's PdArgumentParser reads "help"
    if isinstance(declared.default, list):
        return field(default_factory=declared.default.copy, metadata=metadata)
    return field(default=declared.default, metadata=metadata)


@dataclass
class Settings:
    """A group of keys. `check` is the one way to check them."""

    # Declarations for fields that come from a base class that is not ours.
    inherited_keys: ClassVar[tuple[Key, ...]] = ()

    @classmethod
    def of(cls: type[SettingsType], source: object) -> SettingsType:
        """These settings, checked: `source` itself if it is of this class, and otherwise `copy_of(source)`."""
        if not isinstance(source, cls):
            return cls.copy_of(source)
        _check_as(cls, source)
        return source

    @classmethod
    def copy_of(cls: type[SettingsType], source: object) -> SettingsType:
        """A checked copy of those of these keys that `source` has as attributes, with the defaults for the rest."""
        names = [each.name for each in fields(cls) if hasattr(source, each.name)]
        settings = cls(**{name: getattr(source, name) for name in names})
        _take_aliases(settings, keys_of(cls).values(), source)
        settings.check()
        return settings

    def check(self) -> None:
        """Takes the values given under an alias, and raises UserError for a value that no data could make right."""
        _check_as(type(self), self)

    def check_together(self) -> None:
        """The rules that join several keys. `check` runs that of every class, bases first, so none calls super()."""

    def is_set(self, name: str) -> bool:
        return keys_of(self)[name].is_set(self)


def keys_of(settings: Settings | type[Settings]) -> dict[str, Key]:
    """The declarations of a class of settings, or of an instance's class, by name."""
    declaring: type = settings if isinstance(settings, type) else type(settings)
    return dict(_declarations(declaring))


@cache
def _declarations(settings: type[Settings]) -> dict[str, Key]:
    declared = {each.name: each for each in settings.inherited_keys}
    for each in fields(settings):
        if "key" in each.metadata:
            declared[each.name] = replace(each.metadata["key"], name=each.name)
    return declared


def own_keys(settings: type[Settings]) -> list[Key]:
    """Those that the class itself declares, without its bases'."""
    return [each for each in keys_of(settings).values() if each.name in settings.__annotations__]


def keys_with(settings: Settings | type[Settings], effect: Effect) -> dict[str, Key]:
    """Those that have the effect, or any of several that are joined with `|`."""
    return {name: each for name, each in keys_of(settings).items() if each.effects & effect}


def values_with(settings: Settings, effect: Effect) -> dict[str, object]:
    return {name: getattr(settings, name) for name in keys_with(settings, effect)}


def _check_as(cls: type[Settings], settings: Settings) -> None:
    """Checks the keys of `cls` only, though `settings` may be of a subclass with more."""
    keys = [each for each in keys_of(cls).values() if hasattr(settings, each.name)]
    _take_aliases(settings, keys, settings)
    for each in keys:
        _check_value(each, getattr(settings, each.name))
    for group in reversed(cls.__mro__):
        if issubclass(group, Settings) and "check_together" in vars(group):
            group.check_together(settings)
    for each in keys:
        _check_needs(each, settings)


def _take_aliases(settings: Settings, keys: Iterable[Key], source: object) -> None:
    for each in keys:
        for alias in each.aliases:
            value = getattr(source, alias, None)
            if value is None or value is False:
                continue
            current = getattr(settings, each.name)
            if current not in (value, each.default):
                raise UserError(f"{alias}={value} and {each.name}={current} are one setting. Remove one.")
            setattr(settings, each.name, value)


def _check_value(declared: Key, value: object) -> None:
    is_unset = value is None and declared.default is None
    if declared.check is None or is_unset:
        return
    if isinstance(value, enum.Enum):  # PaddleNLP turns some texts into enums
        value = value.value
    declared.check(declared.name, value)


def _check_needs(declared: Key, settings: Settings) -> None:
    if declared.needs is None or not declared.is_set(settings):
        return
    needed = getattr(settings, declared.needs)
    if not needed:
        advice = f"Set {declared.needs} to true" if needed is False else f"Set {declared.needs}"
        raise UserError(f"{declared.name} is set, but {declared.needs} is not. {advice}, or remove {declared.name}.")
