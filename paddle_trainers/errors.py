"""The one exception for what a user can fix."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input or set-up. The message says what is wrong, where, and how to fix it; the command exits with 2."""


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the known word closest to `word`; empty if none is close."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def is_out_of_memory(error: Exception) -> bool:
    """Paddle passes a MemoryError on from a backward pass as an OSError."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or "MemoryError" in str(error)
    return isinstance(error, MemoryError)
