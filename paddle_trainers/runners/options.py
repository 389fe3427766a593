"""What a runner is asked to do with a batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from paddle_trainers.parallel.sequence import SequenceParallelGroup
from paddle_trainers.timing import StepClock

# A CPU gains nothing from more tokens at once, so a larger batch runs in groups of rows, to hold less memory.
CPU_GROUP_TOKENS = 768


@dataclass(frozen=True)
class ForwardOptions:
    """What to do with a batch. Unless `scale` is None, the gradient of `scale` x the summed objective is added up."""

    scale: float | None = None
    smoothing: float = 0.0  # label smoothing
    noise: float = 0.0  # NEFTune's alpha
    recompute: bool = False  # keep only each block's input, and run the block again in the backward pass
    predict: bool = False  # also find the most likely token at every real position
    read_likeliest: bool = True  # otherwise no tokens are returned, and the host need not wait for the device
    dtype: str | None = None  # of mixed precision
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    clock: StepClock = field(default_factory=StepClock)
    sequence_group: SequenceParallelGroup | None = None  # the ranks that each row is split over
    fast: bool = True  # as `choose_path` decided
