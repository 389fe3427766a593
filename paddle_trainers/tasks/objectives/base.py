"""What a task with labelled rows computes from a head's outputs: its loss, its predictions and their scores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.totals import Totals

# The JSON that one of our datasets stores of a row: the fields that a prediction repeats (`shown`), its `label`, and
# a question's `windows`. None for a row of any other dataset.
RowExample: TypeAlias = Mapping[str, Any] | None


class Objective(ABC):
    """`outputs` has a row for each sequence, or in span QA and tagging for each token."""

    description: str  # Stored in checkpoints, and compared on resume.
    metrics: tuple[str, ...]  # Those that evaluation can give, beside the loss.
    batch_wide = False  # Whether a row's loss depends on the other rows of its batch.

    @abstractmethod
    def units(self, rows: Sequences) -> int:
        """How many terms the loss is averaged over. Raises UserError for labels of the wrong form."""

    @abstractmethod
    def loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        """The sum of those terms, and the counts behind the accuracy. There is at least one term."""

    @abstractmethod
    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[RowExample]) -> list[OutputRecord]:
        """Each row's prediction, with its label if it has one."""

    def predictions(self, outputs: np.ndarray, rows: Sequences) -> tuple[np.ndarray, np.ndarray]:
        """The outputs and the labels as `predict` returns them."""
        return outputs, rows.labels

    @abstractmethod
    def scorer(self) -> Scorer:
        """A new scorer of what `records` gives."""


def new_record(example: RowExample) -> OutputRecord:
    """A record starts with the fields that it repeats of its row."""
    return dict(example["shown"]) if example else {}
