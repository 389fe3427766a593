"""Decides which rows make each optimizer step, and only then deals them to ranks and micro-batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

import numpy as np

T = TypeVar("T")
_SORTED_STEPS = 50


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` items; the last may be shorter."""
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
    sortish: bool = False

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.accumulation * self.ranks

    def steps_per_epoch(self, rows: int) -> int:
        return rows // self.rows_per_step if self.drop_last else math.ceil(rows / self.rows_per_step)

    def epoch(
        self, rows: int, epoch: int, first_step: int = 0, lengths: np.ndarray | None = None
    ) -> Iterator[list[int]]:
        """The row numbers of each step of an epoch, from `first_step` on. With `lengths`, a step's rows are alike."""
        # RandomState's stream is frozen, so a run resumes on the same rows under any NumPy.
        random = np.random.RandomState([self.seed, epoch])
        order = random.permutation(rows)
        if lengths is not None:
            self._sort_within_windows(order, lengths, random)
        for step in range(first_step, self.steps_per_epoch(rows)):
            yield order[step * self.rows_per_step : (step + 1) * self.rows_per_step].tolist()

    def _sort_within_windows(self, order: np.ndarray, lengths: np.ndarray, random: np.random.RandomState) -> None:
        """Sorts each run of 50 steps by length, then shuffles the steps.

        The rows of a short last step stay out of it, or `drop_last` would always drop the shortest ones.
        """
        full = order[: len(order) - len(order) % self.rows_per_step]
        window = _SORTED_STEPS * self.rows_per_step
        for start in range(0, len(full), window):
            rows = full[start : start + window]
            rows[:] = rows[np.argsort(-lengths[rows], kind="stable")]
        random.shuffle(full.reshape(-1, self.rows_per_step))

    def padding_share(self, sizes: np.ndarray, steps: Iterable[list[int]]) -> float:
        """How much of all ranks' micro-batches is padding. `sizes` has each row's length in each padded field."""
        plans = [replace(self, rank=rank) for rank in range(self.ranks)]
        batches = (sizes[rows] for step in steps for plan in plans for rows in plan.deal(step) if rows)
        real_tokens = 0
        padded_tokens = 0
        for batch in batches:
            real_tokens += batch.sum()
            padded_tokens += batch.max(axis=0).sum() * len(batch)
        return float(1 - real_tokens / max(padded_tokens, 1))

    def deal(self, step: Sequence[T]) -> list[list[T]]:
        """This rank's micro-batches: always `accumulation` of them, some empty in a short step."""
        mine = list(step[self.rank :: self.ranks])
        return [mine[i * self.batch_size : (i + 1) * self.batch_size] for i in range(self.accumulation)]
