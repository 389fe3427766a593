"""What a runner is asked to do with a batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from paddle_trainers.parallel.sequence import SequenceParallelGroup
from paddle_trainers.timing import StepClock

# A CPU gains nothing from more tokens at once, so a larger batch runs in groups of rows, to hold less memory.
CPU_GROUP_TOKENS = 768
_FULL_GROUP_WIDTH = 768  # up to this width, a model's groups have that many tokens
_FEWEST_GROUP_TOKENS = 160  # whose products still take longer than reading their weights


def causal_lm_group_tokens(width: int, frozen: bool) -> int:
    """A wider model has more work for each call of a kernel, and so runs as fast on fewer tokens at once.

    That is so only if its weights are frozen, since each group makes a pass over the gradients of trained ones.
    """
    if not frozen or width <= _FULL_GROUP_WIDTH:
        return CPU_GROUP_TOKENS
    return max(CPU_GROUP_TOKENS * _FULL_GROUP_WIDTH**2 // width**2, _FEWEST_GROUP_TOKENS)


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
