"""From key declarations to flags and help, and from flags to values. Every command uses it.

`finetune` and `federate` take `[CONFIG] [--key value ...]`, which `read_settings` reads. A command
with arguments of its own is a `KeyParser`.
"""

import argparse
import glob
import json
import os
import re
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn

from paddle_trainers.api.settings.config_file import read_config
from paddle_trainers.api.settings.conversion import Words, base_type, convert
from paddle_trainers.api.settings.given import GivenValue, given_in, refuse_keys_without_dashes
from paddle_trainers.config.foreign_keys import advice_for
from paddle_trainers.config.keys import KeyGroup, Settings, keys_of
from paddle_trainers.errors import UserError, nearest

_PAIR = re.compile(r"\w[\w.-]*=")


def read_settings(argv: Sequence[str]) -> dict[str, GivenValue]:
    """The keys of `[CONFIG] [--key value ...]`. Flags win over the file."""
    given: dict[str, GivenValue] = {}
    if argv and not argv[0].startswith("--"):
        given = given_in(argv[0], read_config(argv[0]))
        argv = argv[1:]
    words = None
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            words = Words([value] if equals else [])
            given[name.replace("-", "_")] = GivenValue(words, "the command line")
        elif words is None:
            raise UserError(f"{word!r} follows no flag. Give one config file, then flags as --key value.")
        else:
            words.append(word)
    return given


def wants_help(argv: Sequence[str]) -> bool:
    return not argv or "--help" in argv or "-h" in argv


def help_text(usage: str, groups: Iterable[KeyGroup]) -> str:
    lines = [usage]
    for group in groups:
        lines.append(f"\n{group.title}:")
        for declared in group.keys:
            default = "" if declared.default is None else f" [{json.dumps(declared.default)}]"
            tasks = f" For {', '.join(declared.tasks)}." if declared.tasks else ""
            lines.append(f"  --{declared.name}{default}")
            lines.append(f"      {declared.help}{tasks}")
    return "\n".join(lines)


def flags_of_pairs(settings: type[Settings]) -> list[str]:
    """The flags that take NAME=VALUE pairs."""
    hints = typing.get_type_hints(settings)
    return [f"--{name}" for name, hint in hints.items() if base_type(hint) is dict]


def join_pairs(argv: Sequence[str], flags: Collection[str]) -> list[str]:
    """Turns `--columns a=b c=d` into `--columns a=b,c=d`, for commands in which a flag takes one word."""
    joined: list[str] = []
    flag_takes_pairs = False
    for word in argv:
        if word.startswith("--"):
            flag_takes_pairs = _stands_for_one_of(word, flags)
        elif flag_takes_pairs and "=" in joined[-1]:
            if _is_pair(word):
                joined[-1] += f",{word}"
                continue
            flag_takes_pairs = False
        joined.append(word)
    return joined


def _stands_for_one_of(word: str, flags: Collection[str]) -> bool:
    """Whether the word is one of the flags, or its start, with or without `=VALUE`."""
    name = word.removeprefix("--").partition("=")[0].replace("-", "_")
    return bool(name) and any(flag.startswith(f"--{name}") for flag in flags)


def _is_pair(word: str) -> bool:
    """A word that names files, such as year=2024/train.csv, is the command's own argument."""
    return bool(_PAIR.match(word)) and not os.path.exists(word) and not glob.glob(word)


class KeyParser(argparse.ArgumentParser):
    """An argparse parser that also has flags for config keys."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog=prog, description=description)
        self._flags_of_pairs: list[str] = []
        self._abbreviations: dict[str, str] = {}
        self.advice: dict[str, str] = {}  # for flags that it lacks, by name, in place of the usual advice

    def error(self, message: str) -> NoReturn:
        """One line, since the usage of so many flags would bury it."""
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_keys(self, settings: type[Settings], names: Iterable[str]) -> None:
        """A flag for each of these keys of the class. Its value is None where it is not given."""
        keys = keys_of(settings)
        hints = typing.get_type_hints(settings)
        for name in names:
            flag = f"--{name}"
            read = flag_type(hints[name])
            purpose = keys[name].help.replace("%", "%%")
            if base_type(hints[name]) is bool:
                self.add_argument(flag, type=read, nargs="?", const=True, metavar="BOOL", help=purpose)
            else:
                self.add_argument(flag, type=read, help=purpose)
            if base_type(hints[name]) is dict:
                self._flags_of_pairs.append(flag)

    def keep_abbreviation(self, abbreviation: str, flag: str) -> None:
        """For an abbreviation that an earlier release took, and that a newer flag has made ambiguous."""
        self._abbreviations[abbreviation] = flag

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        words = [self._spelled_out(word) for word in argv]
        args, unknown = self.parse_known_args(join_pairs(words, self._flags_of_pairs))
        if unknown:
            self._refuse(unknown)
        return args

    def _refuse(self, unknown: Sequence[str]) -> NoReturn:
        names = [action.dest for action in self._actions if action.option_strings]
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        if not flags:
            refuse_keys_without_dashes(unknown, names)
            self.error(f"unrecognized arguments: {' '.join(map(repr, unknown))}")
        name = flags[0].removeprefix("--").replace("-", "_")
        advice = self.advice.get(name) or advice_for(name, names)
        advice = advice or f"{nearest(name, names)} --help lists them all.".lstrip()
        raise UserError(f"{flags[0][:100]!r} is not a flag of {self.prog}. {advice}")

    def _spelled_out(self, word: str) -> str:
        flag, equals, value = word.partition("=")
        return self._abbreviations.get(flag, flag) + equals + value


def flag_values(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of these keys that a KeyParser found on the command line."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def flag_type(hint: object) -> Callable[[str], object]:
    """For argparse's `type=`: reads a word as a config key of this type is read."""

    def read(text: str) -> object:
        try:
            return convert(Words([text]), hint)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read
