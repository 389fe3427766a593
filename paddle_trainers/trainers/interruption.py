"""Turns SIGTERM and Ctrl-C into a request that the loop can meet at the end of a step."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    """`signal` is the number of the first signal that came, or 0. While not `enabled`, signals act at once.

    All ranks must stop after the same step, so they act on `agreed_signal`.
    """

    def __init__(self) -> None:
        self.signal = 0
        self.agreed_signal = 0
        self.enabled = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT == self.signal:  # a second Ctrl-C means now
            raise KeyboardInterrupt
        self.signal = self.signal or number

    def votes(self) -> list[float]:
        """1 for the signal that this rank got, and 0 for any other."""
        return [float(self.signal == number) for number in _SIGNALS]

    def agree(self, all_votes: Sequence[float]) -> None:
        """Takes the sum of all ranks' `votes`."""
        received = [int(number) for number, votes in zip(_SIGNALS, all_votes, strict=True) if votes]
        self.agreed_signal = max(received, default=0)

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.signal = 0
        self.agreed_signal = 0
        can_listen = self.enabled and threading.current_thread() is threading.main_thread()
        numbers = _SIGNALS if can_listen else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def exit_for(number: int) -> BaseException:
    """What the signal would have done at once."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
