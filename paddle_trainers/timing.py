"""The phases of an optimizer step, the clock that times them, and what is measured of a step."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Phase = Literal["reader", "forward", "backward", "optimizer", "communication"]
PHASES: tuple[Phase, ...] = ("reader", "forward", "backward", "optimizer", "communication")


@dataclass(frozen=True)
class StepSample:
    """One optimizer step. Counts are totals over all ranks, and times are the slowest rank's, in seconds.

    `seconds` covers the phases and the loop between them, and leaves out evaluation, saving and logging.
    benchmark.json stores these fields by name.
    """

    step: int
    loss: float
    ppl: float
    learning_rate: float
    grad_norm: float | None
    seconds: float
    reader: float
    forward: float
    backward: float
    optimizer: float
    communication: float
    rows: int
    real_tokens: int
    supervised_tokens: int
    padded_tokens: int  # padding positions that went through the model
    model_flops: int | None  # by formula; None for an architecture that has none
    peak_memory_mb: float  # the largest of any rank, since its process started
    slowest_rank: int


class StepClock:
    """Adds up the time spent in each phase. `wait` returns once the device has done the work that was queued."""

    def __init__(self, wait: Callable[[], None] = lambda: None, now: Callable[[], float] = time.perf_counter) -> None:
        self.wait = wait
        self.now = now
        self.restart()

    def restart(self) -> None:
        """Forget the time so far. A step begins with reading."""
        self.wait()
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase: Phase = "reader"
        self._phase_started = self.now()

    def switch(self, phase: Phase) -> None:
        """End the current phase, and begin `phase`."""
        self.wait()
        now = self.now()
        self._seconds[self._phase] += now - self._phase_started
        self._phase = phase
        self._phase_started = now

    def read(self) -> dict[Phase, float]:
        """Seconds in each phase since the restart."""
        self.switch(self._phase)
        return dict(self._seconds)
