"""Decides which rows make each optimizer step, and only then deals them to ranks and micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


@dataclass(frozen=True)
class Plan:
    """A step's rows depend on the seed, the epoch and the global batch size alone, however that batch is split."""

    batch_size: int
    accumulation: int = 1
    ranks: int = 1
    rank: int = 0
    seed: int = 0
    drop_last: bool = False

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.accumulation * self.ranks

    def steps_per_epoch(self, rows: int) -> int:
        return rows // self.rows_per_step if self.drop_last else -(-rows // self.rows_per_step)

    def epoch(self, rows: int, epoch: int, first_step: int = 0) -> Iterator[list[int]]:
        """The row numbers of each step of an epoch, from `first_step` on."""
        # RandomState's stream is frozen, so a run resumes on the same rows under any NumPy.
        order = np.random.RandomState([self.seed, epoch]).permutation(rows)
        for step in range(first_step, self.steps_per_epoch(rows)):
            yield order[step * self.rows_per_step : (step + 1) * self.rows_per_step].tolist()

    def deal(self, step: Sequence[T]) -> list[list[T]]:
        """This rank's micro-batches: always `accumulation` of them, some empty in a short step."""
        mine = list(step[self.rank :: self.ranks])
        return [mine[i * self.batch_size : (i + 1) * self.batch_size] for i in range(self.accumulation)]
