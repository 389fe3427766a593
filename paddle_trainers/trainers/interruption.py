"""Turns a signal, or a reader of the output that has gone, into a request to save and stop."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import TypeVar

from paddle_trainers.console import ClosableStream
from paddle_trainers.parallel import ranks

Result = TypeVar("Result")

_HANDLED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
# Where ranks differ, the last counts. Ctrl-C also ends the `tee` that reads the output, so a closed pipe comes first.
_CAUSES = (signal.SIGPIPE, *_HANDLED)


class Abandoned(BaseException):
    """An evaluation has stopped, on all ranks, so that its step can be saved."""


class _CutShort(BaseException):
    """This rank's work on a batch."""


class Interruption:
    """`signal` is the number of the signal that came, or 0. While not `enabled`, signals act at once.

    All ranks must stop at the same point, so they act on `agreed_signal`.
    """

    def __init__(self) -> None:
        self.signal = 0
        self.agreed_signal = 0
        self.enabled = True
        self._is_listening = False
        self._may_abandon = False
        self._may_cut_short = False

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT == self.signal:  # a second Ctrl-C means now
            raise KeyboardInterrupt
        if self.signal in (0, signal.SIGPIPE):
            self.signal = number
        if self._may_cut_short:
            self._may_cut_short = False
            raise _CutShort

    def _note_closed_output(self) -> None:
        self.signal = self.signal or signal.SIGPIPE

    def votes(self) -> list[float]:
        """1 for the signal that this rank got, and 0 for any other."""
        return [float(self.signal == number) for number in _CAUSES]

    def agree(self, all_votes: Sequence[float]) -> None:
        """Takes the sum of all ranks' `votes`."""
        received = [int(number) for number, votes in zip(_CAUSES, all_votes, strict=True) if votes]
        self.agreed_signal = received[-1] if received else 0

    def ask_ranks(self) -> int:
        """Every rank must call it. Returns `agreed_signal`."""
        self.agree(ranks.add_up(self.votes()))
        return self.agreed_signal

    @contextmanager
    def listening(self, save: Callable[[], None] | None = None) -> Iterator[None]:
        """A signal that nothing in the block has met takes effect at its end, after `save`.

        An inner block leaves that to the outer one.
        """
        if self._is_listening or not self.enabled:
            yield
            return
        self.signal = 0
        self.agreed_signal = 0
        self._is_listening = True
        try:
            with self._handlers():
                yield
                if self.ask_ranks() and save:
                    save()
        finally:
            self._is_listening = False
        if self.agreed_signal:
            raise exit_for(self.agreed_signal)

    @contextmanager
    def _handlers(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [number for number in _HANDLED if not (is_nohup and number == signal.SIGHUP)]
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            with (
                redirect_stdout(ClosableStream(sys.stdout, self._note_closed_output)),
                redirect_stderr(ClosableStream(sys.stderr, self._note_closed_output)),
            ):
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    # An evaluation can take far longer than a scheduler waits, and changes nothing, so it gives way.

    @contextmanager
    def abandoning_evaluations(self) -> Iterator[None]:
        """In this block, `check_evaluation` raises Abandoned once any rank has had a signal."""
        self._may_abandon = self._is_listening
        try:
            yield
        finally:
            self._may_abandon = False

    def check_evaluation(self) -> None:
        """Every rank must call it, after each of its batches."""
        if self._may_abandon and any(ranks.gather(self.signal)):
            raise Abandoned

    def unless_signalled(self, work: Callable[[], Result]) -> Result | None:
        """For the work on one batch, if no other rank takes part in it. A signal then ends it at once."""
        if self._may_abandon and self.signal:
            return None
        try:
            self._may_cut_short = self._may_abandon
            result = work()
            self._may_cut_short = False
        except _CutShort:
            return None
        finally:
            self._may_cut_short = False
        return result


def exit_for(number: int) -> BaseException:
    """What the signal would have done at once."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
