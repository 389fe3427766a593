"""Reads and checks the options of the `bench` functions, which may be values or a flag's text."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

from paddle_trainers.api.settings.conversion import convert
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.gate.intervals import MIN_RUNS
from paddle_trainers.bench.launch.ab import Budget
from paddle_trainers.errors import UserError

Value = TypeVar("Value")


def read_option(name: str, value: object, read: Callable[[str], Value]) -> Value:
    """`read` is `fraction`, `seconds` or `at_least(...)`, with which the flag is checked too."""
    try:
        return read(str(value))
    except ValueError as error:
        raise UserError(f"{name}: {error}.") from None


def read_optional(name: str, value: object, read: Callable[[str], Value]) -> Value | None:
    return None if value is None else read_option(name, value, read)


def fraction(text: str) -> float:
    value = _number(text.removesuffix("%"))
    if text.endswith("%") and value >= 0:
        return value / 100
    if 0 <= value < 1 or value == math.inf:
        return value
    raise ValueError(f"{text!r} is neither a fraction below 1 (0.05) nor a percentage (5%)")


def seconds(text: str) -> float:
    value = _number(text)
    if not 0 < value < 1e9:
        raise ValueError(f"{text!r} is not a positive number of seconds")
    return value


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        refusal = ValueError(f"{text!r} is not a whole number from {least}")
        try:
            number = cast(int, convert(text, int))
        except ValueError:
            raise refusal from None
        if number < least:
            raise refusal
        return number

    return whole_number


def refuse_empty(flags: Mapping[str, str | None]) -> None:
    """An unset shell variable gives an empty value, and leaving it out would measure something else."""
    for flag, value in flags.items():
        if value is not None and not value.strip():
            raise UserError(f"{flag} is empty. Give it a value, or leave the option out.")


def read_rules(tolerance: object, memory_tolerance: object, loss_tolerance: object, allow: Sequence[str]) -> Rules:
    return Rules(
        read_option("tolerance", tolerance, fraction),
        read_option("memory_tolerance", memory_tolerance, fraction),
        read_option("loss_tolerance", loss_tolerance, fraction),
        allowed_keys(allow),
    )


def allowed_keys(allow: Sequence[str]) -> tuple[str, ...]:
    return (allow,) if isinstance(allow, str) else tuple(allow)


def read_budget(
    max_runs: int, max_seconds: float | None, timeout: float | None, skip_steps: int | None, in_turns: bool
) -> Budget:
    return Budget(
        max_runs=read_option("max_runs", max_runs, at_least(MIN_RUNS)),
        max_seconds=read_optional("max_seconds", max_seconds, seconds),
        timeout=read_optional("timeout", timeout, seconds),
        warmup_steps=read_optional("skip_steps", skip_steps, at_least(0)),
        lockstep=not in_turns,
    )


def optional_path(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path)


def path_list(name: str, paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[Path]:
    listed = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    if not listed:
        raise UserError(f"{name} is empty. Name at least one file or folder.")
    return listed


def job_settings(settings: Mapping[str, object] | None) -> dict[str, str]:
    """As the text of flags: the job is `finetune`, which converts and checks them. None leaves a key unset."""
    return {key: _flag_text(value) for key, value in (settings or {}).items() if value is not None}


def swept_settings(sweep: Mapping[str, Sequence[object]] | None) -> dict[str, list[str]]:
    swept = {}
    for key, values in (sweep or {}).items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise UserError(f"sweep must give {key} a list of values to try, as {{'ranks': [1, 2]}}, not {values!r}.")
        swept[key] = [_flag_text(value) for value in values]
    return swept


def _flag_text(value: object) -> str:
    is_json = value is None or isinstance(value, bool | list | tuple | dict)
    return json.dumps(value, default=str) if is_json else str(value)


def _number(text: str) -> float:
    """Infinity is a number here, unlike in a config key. Anything else is nan, which fails every comparison."""
    try:
        return float(text)
    except ValueError:
        return math.nan
