"""The one exception for what a user can fix."""

import errno
import os
from collections.abc import Iterable
from difflib import get_close_matches

# What the system's loader says of a library for which there is no room.
_LOADER_WORDS = (os.strerror(errno.ENOMEM), "failed to map segment", "cannot map zero-fill pages")


class UserError(ValueError):
    """Bad input or set-up. The message says what is wrong, where, and how to fix it; the command exits with 2."""


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the known word closest to `word`; empty if none is close."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def is_out_of_memory(error: Exception) -> bool:
    """Paddle passes a MemoryError on from a backward pass as an OSError, and the loader's words as a RuntimeError."""
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, OSError | RuntimeError | ImportError):
        return any(words in str(error) for words in ("MemoryError", *_LOADER_WORDS))
    return isinstance(error, MemoryError)
