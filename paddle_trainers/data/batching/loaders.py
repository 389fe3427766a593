"""Feeds the trainer: collated micro-batches, a whole step at a time, and evaluation batches in file order."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, tee, zip_longest
from typing import Any

import numpy as np

from paddle_trainers.console import say
from paddle_trainers.data.batching.plan import Plan, chunks
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle

Collate = Callable[[list[Any]], Mapping[str, Any]]


def is_stream(dataset: Any) -> bool:
    """Whether the rows can only be read in order."""
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, paddle.io.IterableDataset) or not indexed


def reseed(*key: int) -> None:
    """Makes every later random draw a function of `key`, so that a resumed run needs no generator's state."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    paddle.seed(seed)


def _sizes(row: Any) -> list[int]:
    """The length of each field that a collator would pad: the token ids if the row names them, or else all."""
    if isinstance(row, Mapping):
        row = [row[name] for name in sorted(row) if str(name).endswith(("input_ids", "labels"))] or list(row.values())
    fields = row if isinstance(row, list | tuple) else [row]
    sizes = [len(field) if isinstance(field, str | list | tuple) else _count(field) for field in fields]
    return sizes if any(sizes) else [len(fields)]


def _count(field: Any) -> int:
    return math.prod(field.shape) if len(getattr(field, "shape", ())) else 0


class MicroBatch(dict[str, Any]):
    """A collated batch, empty where a short step has no rows left. It knows all the micro-batches of its step."""

    step: Sequence[Mapping[str, Any]] = ()
    index = 0


class _Collating(paddle.io.Dataset):
    """For loader workers: an item is a whole micro-batch, named by its row numbers."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, numbers: list[int]) -> dict[str, Any]:
        return dict(self.collate([self.dataset[number] for number in numbers])) if numbers else {}

    def __len__(self) -> int:
        return len(self.dataset)


def _collated(dataset: Any, collate: Collate, batches: Iterable[list[int]], workers: int) -> Iterator[dict[str, Any]]:
    source = _Collating(dataset, collate)
    if not workers:
        yield from map(source.__getitem__, batches)
        return
    batches = list(batches)
    sampler = [[numbers] for numbers in batches if numbers]
    loaded = iter(paddle.io.DataLoader(source, batch_sampler=sampler, collate_fn=_only, num_workers=workers))
    for numbers in batches:
        yield next(loaded) if numbers else {}


def _only(items: list[Any]) -> Any:
    """The micro-batch, with arrays for tensors, which cannot leave a worker."""
    return {key: value.numpy() if isinstance(value, paddle.Tensor) else value for key, value in items[0].items()}


@dataclass
class StreamSteps:
    """Training steps from a dataset without an index. Every rank reads all of it, over and over, and keeps its share.

    `completed` gives the number of steps done, and `before_step` is called as a step's reading begins.
    """

    dataset: Any
    collate: Collate
    plan: Plan
    completed: Callable[[], int]
    before_step: Callable[[], None]
    workers: int = 0

    def _rest_of_epoch(self) -> tuple[int, Iterator[dict[str, Any]]]:
        """How many of the epoch's steps are done, and the micro-batches of the others."""
        steps = islice(self._passes(), self.completed(), None)
        return self.completed(), (dict(self.collate(rows)) if rows else {} for s in steps for rows in self.plan.deal(s))

    def _passes(self) -> Iterator[list[Any]]:
        if self.plan.sortish:
            raise UserError("sortish_sampler needs a train_dataset with a length and an index. Turn it off.")
        while True:
            steps = chunks(self.dataset, self.plan.rows_per_step)
            whole = (step for step in steps if len(step) == self.plan.rows_per_step or not self.plan.drop_last)
            if (first := next(whole, None)) is None:
                raise UserError(
                    "train_dataset gives too few rows for a step. Check that it can be read more than once."
                )
            yield first
            yield from whole

    def __iter__(self) -> Iterator[MicroBatch]:
        done, batches = self._rest_of_epoch()
        for _ in range(done * self.plan.accumulation):
            yield MicroBatch()  # PaddleNLP's loop skips these when it resumes
        while True:
            self.before_step()
            reseed(self.plan.seed, self.completed(), self.plan.rank)
            if not (step := list(islice(batches, self.plan.accumulation))):
                return
            for index, inputs in enumerate(step):
                batch = MicroBatch(inputs)
                batch.step, batch.index = step, index
                yield batch


class PlannedSteps(StreamSteps):
    """Training steps from an indexed dataset, in a seeded order. Resuming reads no earlier row."""

    @property
    def steps_per_epoch(self) -> int:
        return self.plan.steps_per_epoch(len(self.dataset))

    def __len__(self) -> int:
        return self.steps_per_epoch * self.plan.accumulation

    @cached_property
    def _lengths(self) -> np.ndarray | None:
        """What the sortish sampler sorts by. Says how much padding that saves in the first epoch."""
        if not self.plan.sortish:
            return None
        plan, rows = self.plan, [_sizes(self.dataset[number]) for number in range(len(self.dataset))]
        sizes = np.array(list(zip_longest(*rows, fillvalue=0))).T
        lengths = sizes.sum(axis=1)
        now, before = (plan.padding_share(sizes, plan.epoch(len(rows), 0, 0, by)) for by in (lengths, None))
        say(f"sortish_sampler: {now:.1%} of the collated batches is padding, against {before:.1%} in random order.")
        return lengths

    def _rest_of_epoch(self) -> tuple[int, Iterator[dict[str, Any]]]:
        epoch, done = divmod(self.completed(), self.steps_per_epoch)
        steps = self.plan.epoch(len(self.dataset), epoch, done, self._lengths)
        batches = (rows for step in steps for rows in self.plan.deal(step))
        return done, _collated(self.dataset, self.collate, batches, self.workers)


@dataclass
class EvaluationBatches:
    """Rounds of one batch a rank, as (row numbers, inputs). A rank with nothing left in a round gets no numbers.

    With `always_feed`, that rank gets the round's first batch again, for modes in which all ranks must run the model.
    """

    dataset: Any
    collate: Collate
    batch_size: int
    ranks: int
    rank: int
    workers: int = 0
    always_feed: bool = False

    @property
    def rounds(self) -> int | None:
        return None if is_stream(self.dataset) else -(-len(self.dataset) // (self.batch_size * self.ranks))

    def _mine(self, rows: Iterable[Any]) -> Iterator[tuple[range, list[Any]]]:
        for number, batches in enumerate(chunks(chunks(rows, self.batch_size), self.ranks)):
            start = (number * self.ranks + self.rank) * self.batch_size
            if self.rank < len(batches):
                yield range(start, start + len(batches[self.rank])), batches[self.rank]
            else:
                yield range(0), batches[0] if self.always_feed else []

    def __iter__(self) -> Iterator[tuple[range, dict[str, Any]]]:
        if is_stream(self.dataset):
            return ((numbers, dict(self.collate(rows)) if rows else {}) for numbers, rows in self._mine(self.dataset))
        first, second = tee(self._mine(range(len(self.dataset))))
        batches = _collated(self.dataset, self.collate, (rows for _, rows in second), self.workers)
        return zip((numbers for numbers, _ in first), batches, strict=True)
