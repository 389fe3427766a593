"""What `self_check.py` finds. It stands apart so that `doctor` can name it before Paddle is imported."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PrecisionCheck:
    """A small model, trained in one precision on the fast path and on the stock path.

    `gaps` has the relative gap of the "loss", the "gradient" and the logits of "generation" between the two paths,
    and of the loss between an unbroken run and its "resume". Rounding explains a gap up to `limit`.
    """

    precision: str
    gaps: dict[str, float]
    limit: float
    fast_tokens_per_second: float
    stock_tokens_per_second: float

    @property
    def failures(self) -> list[str]:
        """The names of the gaps that are over the limit, or not a number."""
        return [name for name, gap in self.gaps.items() if not gap <= self.limit]
