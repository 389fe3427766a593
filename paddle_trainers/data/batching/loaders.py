"""Feeds the trainer: collated micro-batches, a whole step at a time, and evaluation batches in file order."""

import math
import os
import random
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, tee, zip_longest
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from paddle_trainers.console import say
from paddle_trainers.data.batching.batches import Batch
from paddle_trainers.data.batching.mixing import source_ranges
from paddle_trainers.data.batching.plan import Plan, chunks
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle

T = TypeVar("T")


class IndexedDataset(Protocol):
    """Rows with a length and an index, such as a list or a `paddle.io.Dataset`. A row is what the collator takes."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class StreamDataset(Protocol):
    """Rows that can only be read in order, such as a `paddle.io.IterableDataset`."""

    def __iter__(self) -> Iterator[object]: ...


Dataset = IndexedDataset | StreamDataset


class Collate(Protocol):
    """Makes one batch from a list of a dataset's rows."""

    def __call__(self, rows: list, /) -> Batch: ...


def is_stream(dataset: object) -> bool:
    """Whether the rows can only be read in order."""
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, paddle.io.IterableDataset) or not indexed


def reseed(*key: int) -> None:
    """Makes every later random draw a function of `key`, so that a resumed run needs no generator's state."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    paddle.seed(seed)


class MicroBatch(dict[str, Any]):
    """A collated batch, empty where a short step has no rows left. It knows all the micro-batches of its step."""

    step: Sequence[Batch] = ()
    index = 0


@dataclass
class StreamSteps:
    """Training steps from a dataset without an index. Every rank reads all of it, over and over, and keeps its rows.

    `completed` gives the number of steps done, and `before_step` is called as a step's reading begins.
    """

    dataset: Dataset
    collate: Collate
    plan: Plan
    completed: Callable[[], int]
    before_step: Callable[[], None]
    workers: int = 0

    def __iter__(self) -> Iterator[MicroBatch]:
        steps_done, batches = self._rest_of_epoch()
        for _ in range(steps_done * self.plan.accumulation):
            yield MicroBatch()  # PaddleNLP's loop skips these when it resumes
        while True:
            self.before_step()
            reseed(self.plan.seed, self.completed(), self.plan.rank)
            step = list(islice(batches, self.plan.accumulation))
            if not step:
                return
            for index, inputs in enumerate(step):
                batch = MicroBatch(inputs)
                batch.step = step
                batch.index = index
                yield batch

    def _rest_of_epoch(self) -> tuple[int, Iterator[dict[str, Any]]]:
        """How many of the epoch's steps are done, and the micro-batches of the others."""
        steps = islice(self._endless_steps(), self.completed(), None)
        batches = (_collate(self.collate, rows) for step in steps for rows in self.plan.deal(step))
        return self.completed(), batches

    def _endless_steps(self) -> Iterator[list[object]]:
        if self.plan.sortish:
            raise UserError("sortish_sampler needs a train_dataset with a length and an index. Turn it off.")
        while True:
            made_a_step = False
            for step in chunks(cast(StreamDataset, self.dataset), self.plan.rows_per_step):
                if len(step) == self.plan.rows_per_step or not self.plan.drop_last:
                    made_a_step = True
                    yield step
            if not made_a_step:
                raise UserError(
                    "train_dataset gives too few rows for a step. Check that it can be read more than once."
                )


class PlannedSteps(StreamSteps):
    """Training steps from an indexed dataset, in a seeded order. Resuming reads no earlier row."""

    dataset: IndexedDataset

    @property
    def steps_per_epoch(self) -> int:
        return self.plan.steps_per_epoch(len(self.dataset))

    def __len__(self) -> int:
        return self.steps_per_epoch * self.plan.accumulation

    def _rest_of_epoch(self) -> tuple[int, Iterator[dict[str, Any]]]:
        epoch, steps_done = divmod(self.completed(), self.steps_per_epoch)
        steps = self.plan.epoch(len(self.dataset), epoch, steps_done, self._sort_lengths)
        batches = (rows for step in steps for rows in self.plan.deal(step))
        return steps_done, _load_batches(self.dataset, self.collate, batches, self.workers)

    @cached_property
    def _sort_lengths(self) -> np.ndarray | None:
        """What the sortish sampler sorts by. Says how much padding that saves in the first epoch."""
        if not self.plan.sortish:
            return None
        rows = [_field_lengths(self.dataset[number]) for number in range(len(self.dataset))]
        sizes = np.array(list(zip_longest(*rows, fillvalue=0))).T
        lengths = sizes.sum(axis=1)
        when_sorted = self.plan.padding_share(sizes, self.plan.epoch(len(rows), 0, lengths=lengths))
        when_random = self.plan.padding_share(sizes, self.plan.epoch(len(rows), 0))
        say(
            f"sortish_sampler: {when_sorted:.1%} of the collated batches is padding, against {when_random:.1%} in "
            "random order."
        )
        return lengths


@dataclass
class EvaluationBatches:
    """Rounds of one batch a rank, as (row numbers, inputs). A rank with nothing left in a round gets no numbers.

    With `always_feed`, that rank gets the round's first batch again, for modes in which all ranks must run the model.
    """

    dataset: Dataset
    collate: Collate
    batch_size: int
    ranks: int
    rank: int
    workers: int = 0
    always_feed: bool = False

    @cached_property
    def sources(self) -> dict[str, range]:
        """The rows of each source of a mix. No batch has rows of two."""
        return source_ranges(self.dataset)

    @property
    def rounds(self) -> int | None:
        if is_stream(self.dataset):
            return None
        return math.ceil(sum(math.ceil(len(rows) / self.batch_size) for rows in self._stretches()) / self.ranks)

    def __iter__(self) -> Iterator[tuple[range, dict[str, Any]]]:
        if is_stream(self.dataset):
            dealt = self._deal(chunks(cast(StreamDataset, self.dataset), self.batch_size))
            return ((numbers, _collate(self.collate, rows)) for numbers, rows in dealt)
        dataset = cast(IndexedDataset, self.dataset)
        to_report, to_load = tee(self._deal(rows for own in self._stretches() for rows in chunks(own, self.batch_size)))
        batches = _load_batches(dataset, self.collate, (rows for _, rows in to_load), self.workers)
        return zip((numbers for numbers, _ in to_report), batches, strict=True)

    def _stretches(self) -> list[range]:
        return list(self.sources.values()) or [range(len(cast(IndexedDataset, self.dataset)))]

    def _deal(self, all_batches: Iterable[list[T]]) -> Iterator[tuple[range, list[T]]]:
        """This rank's rows in each round, with their numbers."""
        rows_before = 0
        for batches in chunks(all_batches, self.ranks):
            start = rows_before + sum(map(len, batches[: self.rank]))
            rows_before += sum(map(len, batches))
            if self.rank < len(batches):
                yield range(start, start + len(batches[self.rank])), batches[self.rank]
            elif self.always_feed:
                yield range(0), batches[0]
            else:
                yield range(0), []


def _collate(collate: Collate, rows: list[object]) -> dict[str, Any]:
    return dict(collate(rows)) if rows else {}


class _CollatedDataset(paddle.io.Dataset):
    """For loader workers: an item is a whole micro-batch, named by its row numbers."""

    def __init__(self, dataset: IndexedDataset, collate: Collate) -> None:
        self.dataset = dataset
        self.collate = collate

    def __getitem__(self, numbers: list[int]) -> dict[str, Any]:
        return _collate(self.collate, [self.dataset[number] for number in numbers])

    def __len__(self) -> int:
        return len(self.dataset)


def _load_batches(
    dataset: IndexedDataset, collate: Collate, batches: Iterable[list[int]], workers: int
) -> Iterator[dict[str, Any]]:
    """Collates each list of row numbers, here or in worker processes."""
    source = _CollatedDataset(dataset, collate)
    if not workers:
        for numbers in batches:
            yield source[numbers]
        return
    batches = list(batches)
    sampler = [[numbers] for numbers in batches if numbers]
    loader = paddle.io.DataLoader(
        source, batch_sampler=sampler, collate_fn=_parcel, num_workers=workers, worker_init_fn=_leave_signals_to_the_run
    )
    loaded = iter(loader)
    for numbers in batches:
        yield next(loaded)[1].batch if numbers else {}


def _leave_signals_to_the_run(worker: int) -> None:
    """A scheduler signals every process of a job, and a worker's death would fail the run before it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    run_pid = os.getppid()

    def end_with_the_run() -> None:
        """Paddle's worker would wait for ever for a run that was killed."""
        while os.getppid() == run_pid:
            received = signal.sigtimedwait({signal.SIGTERM}, 1)
            if received and received.si_pid == run_pid:
                break
        os._exit(0)

    threading.Thread(target=end_with_the_run, daemon=True).start()


@dataclass
class _Parcel:
    """Hides a batch from Paddle's loader, which would move its arrays to the GPU before we have read them."""

    batch: dict[str, Any]


def _parcel(items: list[Batch]) -> tuple[np.ndarray, _Parcel]:
    """A worker's one micro-batch, after the one array that the loader insists on. Tensors cannot leave a worker."""
    batch = {key: value.numpy() if isinstance(value, paddle.Tensor) else value for key, value in items[0].items()}
    return np.zeros(1), _Parcel(batch)


def _field_lengths(row: object) -> list[int]:
    """The length of each field that a collator would pad: the token ids if the row names them, or else all."""
    if isinstance(row, Mapping):
        token_fields = [row[name] for name in sorted(row) if str(name).endswith(("input_ids", "labels"))]
        fields = token_fields or list(row.values())
    elif isinstance(row, list | tuple):
        fields = list(row)
    else:
        fields = [row]
    lengths = [_length(field) for field in fields]
    return lengths if any(lengths) else [len(fields)]  # a row of plain numbers is itself the sequence


def _length(field: object) -> int:
    """How many items a text, a list, an array or a tensor has. A single number has none."""
    if isinstance(field, str | list | tuple):
        return len(field)
    shape = getattr(field, "shape", ())
    return math.prod(shape) if len(shape) else 0
