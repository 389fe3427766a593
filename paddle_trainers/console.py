"""What a run tells the person watching it. Only the first rank speaks."""

import errno
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from tqdm import tqdm

_noticed: set[str] = set()
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def is_first_rank() -> bool:
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"


def say(text: str) -> None:
    """Print a line on stdout, above any progress bar."""
    if is_first_rank():
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()


def notice(text: str) -> None:
    """Say on stderr, once a process, that the run differs from what was asked for."""
    if is_first_rank() and text not in _noticed:
        _noticed.add(text)
        tqdm.write(f"notice: {text}", file=sys.stderr)


@contextmanager
def own_notices(given: set[str] | None = None) -> Iterator[None]:
    """For a function that stands for a command: it gives each of its notices, whatever the process has said before.

    Blocks that share the set `given` count as one.
    """
    global _noticed
    outside = _noticed
    _noticed = set() if given is None else given
    try:
        yield
    finally:
        _noticed = outside


class ClosableStream:
    """Stands for stdout or stderr. Once its pipe or its terminal has gone, it calls `on_close` and drops the text."""

    def __init__(self, stream: TextIO, on_close: Callable[[], None]) -> None:
        self._stream = stream
        self._on_close = on_close

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._closing():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._closing():
            self._stream.flush()

    @contextmanager
    def _closing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            silence(self._stream)
            self._on_close()


def silence(stream: TextIO) -> None:
    """For a stream that nobody reads any more. Python would complain as it flushes that at exit."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def progress(label: str, total: int | None, unit: str, *, initial: int = 0, hidden: bool = False) -> tqdm:
    """A bar with the time left. It appears on a terminal only, and only once the phase has taken a second."""
    hidden = hidden or not is_first_rank() or not sys.stderr.isatty()
    return tqdm(desc=label, total=total, unit=unit, initial=initial, disable=hidden, delay=1, leave=False)


def printable(text: str) -> str:
    """Users' text on one line, with control characters spelled out so that a terminal does not act on them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
