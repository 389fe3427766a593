"""Splits a step's time into phases."""

import time
from collections.abc import Callable

from paddle_trainers.bench.steps import PHASES


class StepClock:
    """A stopwatch with one dial a phase. `wait` returns once the device has done the work that was queued."""

    def __init__(self, wait: Callable[[], None] = lambda: None, now: Callable[[], float] = time.perf_counter) -> None:
        self.wait, self.now = wait, now
        self.restart()

    def restart(self) -> None:
        """Forget the time so far. A step begins with reading."""
        self.wait()
        self._seconds, self._phase, self._mark = dict.fromkeys(PHASES, 0.0), "reader", self.now()

    def switch(self, phase: str) -> None:
        self.wait()
        mark = self.now()
        self._seconds[self._phase] += mark - self._mark
        self._phase, self._mark = phase, mark

    def read(self) -> dict[str, float]:
        self.switch(self._phase)
        return dict(self._seconds)
