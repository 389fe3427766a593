"""What is measured of one optimizer step."""

from dataclasses import dataclass

PHASES = ("reader", "forward", "backward", "optimizer", "communication")


@dataclass(frozen=True)
class StepSample:
    """One optimizer step. Counts are totals over all ranks, and times are the slowest rank's, in seconds.

    `seconds` covers the phases and the loop between them, and leaves out evaluation, saving and logging.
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
