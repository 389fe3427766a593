"""Sums and counts. Every reported mean is one of these divided by another, after all batches and ranks are added."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields


@dataclass(frozen=True)
class Totals:
    """Checkpoints store these fields, so their names and their order stay.

    Until a step or a batch has been added up, a field may hold a scalar on the device: see sums.py.
    """

    rows: float = 0
    real_tokens: float = 0
    padded_tokens: float = 0  # padding that went through the model
    supervised: float = 0  # what the loss is averaged over
    objective: float = 0.0  # with label smoothing
    nll: float = 0.0  # without
    judged: float = 0  # supervised tokens whose prediction is known, which a custom loss does not give
    correct: float = 0
    flops: float = 0
    extra: Mapping[str, float] = field(default_factory=dict)  # the task's own sums, which its `extra_sums` names

    def __add__(self, other: "Totals") -> "Totals":
        sums = (own + added for own, added in zip(self.values(), other.values(), strict=True))
        extra = {name: self.extra.get(name, 0) + other.extra.get(name, 0) for name in {**self.extra, **other.extra}}
        return Totals.of(sums, extra)

    @classmethod
    def of(cls, values: Iterable[float], extra: Mapping[str, float] | None = None) -> "Totals":
        """From what `values` returns."""
        names = [each.name for each in fields(cls) if each.name != "extra"]
        return cls(**dict(zip(names, values, strict=True)), extra=extra or {})

    def values(self) -> tuple[float, ...]:
        """All but `extra`."""
        return tuple(value for name, value in vars(self).items() if name != "extra")

    @property
    def loss(self) -> float:
        return self.objective / self.supervised

    @property
    def ppl(self) -> float:
        return perplexity(self.nll / self.supervised)

    def accuracy(self) -> dict[str, float]:
        return {"accuracy": self.correct / self.judged} if self.judged else {}


def perplexity(nll: float) -> float:
    """exp(nll), capped near the largest float so that it stays a JSON number."""
    return math.exp(min(nll, 700.0))
