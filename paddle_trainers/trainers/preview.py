"""The batches that a training or an evaluation will come to, for a task that has to see them beforehand."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.console import progress
from paddle_trainers.data.batching.batches import Batch
from paddle_trainers.data.batching.loaders import Dataset, EvaluationBatches
from paddle_trainers.trainers import feeding


@dataclass(frozen=True)
class Preview:
    """This rank's batch of each round, which is empty where it has none. Nothing is read until it is iterated."""

    make_batches: Callable[[], EvaluationBatches]
    most_rounds: int | None
    quiet: bool
    after_round: Callable[[], None]  # may end the pass, on all ranks, for a signal

    def __iter__(self) -> Iterator[Batch]:
        batches = self.make_batches()
        rounds = min(filter(None, [batches.rounds, self.most_rounds]), default=None)
        with progress("Scoring", rounds, "batch", hidden=self.quiet) as bar:
            for rows, batch in islice(batches, self.most_rounds):
                yield batch if rows else {}
                self.after_round()
                bar.update()


def planned_rows(dataset: Dataset, args: TrainingArguments, settings: TrainerSettings) -> Dataset:
    """The rows that training will reach, which in a run of less than an epoch are not all."""
    rows = feeding.as_indexed(dataset)
    plan = feeding.make_plan(args, settings)
    if rows is None or plan.sortish:
        return dataset
    steps_per_epoch = plan.steps_per_epoch(len(rows))
    steps = args.max_steps if args.max_steps > 0 else math.ceil(steps_per_epoch * args.num_train_epochs)
    if steps >= steps_per_epoch:
        return dataset
    return paddle.io.Subset(rows, list(chain.from_iterable(islice(plan.epoch(len(rows), 0), steps))))
