"""Checks of one key's value. A check is called with the key's name and the value, and raises UserError."""

from collections.abc import Callable, Collection
from typing import Any

from paddle_trainers.errors import UserError, nearest

# Each check takes values of its own type.
Check = Callable[[str, Any], None]


def require(name: str, value: object, holds: bool, rule: str) -> None:
    if not holds:
        raise UserError(f"{name} must be {rule}, not {value!r}.")


def must_be(rule: str, holds: Callable[..., bool]) -> Check:
    """`rule` completes the sentence "NAME must be ...". None, which leaves a key unset, passes."""

    def check(name: str, value: object) -> None:
        require(name, value, value is None or holds(value), rule)

    return check


def at_least(least: float) -> Check:
    return must_be(f"at least {least}", lambda value: value >= least)


def above(bound: float) -> Check:
    return must_be(f"above {bound}", lambda value: value > bound)


def between(least: float, most: float) -> Check:
    """Both ends are allowed."""
    return must_be(f"between {least} and {most}", lambda value: least <= value <= most)


def share_below(bound: float) -> Check:
    return must_be(f"at least 0 and below {bound}", lambda value: 0 <= value < bound)


def one_of(choices: Collection[str], advice: str = "") -> Check:
    def check(name: str, value: object) -> None:
        if value not in choices:
            message = f"{name} must be one of {', '.join(choices)}, not {value!r}.{nearest(str(value), choices)}"
            raise UserError(f"{message} {advice}".rstrip())

    return check


valid_seed = between(0, 2**31 - 1)
