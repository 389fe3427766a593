"""The phases of an optimizer step, the clock that times them, and what is measured of a step."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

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


class Moment(Protocol):
    """A point in a device's work."""

    def seconds_until(self, later: "Moment") -> float: ...


@dataclass(frozen=True)
class HostMoment:
    seconds: float = field(default_factory=time.perf_counter)

    def seconds_until(self, later: Moment) -> float:
        assert isinstance(later, HostMoment)
        return later.seconds - self.seconds


class StepClock:
    """Adds up the time spent in each phase. It only notes the moments that `now` gives until it is read."""

    def __init__(self, now: Callable[[], Moment] = HostMoment) -> None:
        self.now = now
        self.restart()

    def restart(self) -> None:
        """Forget the time so far. A step begins with reading."""
        self._starts: list[tuple[Phase, Moment]] = [("reader", self.now())]

    def switch(self, phase: Phase) -> None:
        """End the current phase, and begin `phase`."""
        current, _ = self._starts[-1]
        if phase != current:
            self._starts.append((phase, self.now()))

    def read(self) -> dict[Phase, float]:
        """Seconds in each phase since the restart."""
        seconds = dict.fromkeys(PHASES, 0.0)
        end = self.now()
        for phase, start in reversed(self._starts):
            seconds[phase] += start.seconds_until(end)
            end = start
        return seconds
