"""A label for each token."""

from collections.abc import Sequence

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.reference import token_losses
from paddle_trainers.tasks.objectives.base import Objective, RowExample
from paddle_trainers.tasks.objectives.labels import padded_runs, require_labels
from paddle_trainers.tasks.objectives.losses import (
    accuracy_counts,
    select_rows,
)
from paddle_trainers.tasks.objectives.scorers import (
    TaggingScorer,
)
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.totals import Totals


def _token_tags(rows: Sequences) -> np.ndarray:
    """The labels without their padding, end to end as the tokens are."""
    real = np.arange(rows.labels.shape[1]) < rows.lengths[:, None]
    return rows.labels[real]


class Tagging(Objective):
    """Cross-entropy of each labelled token."""

    metrics = ("accuracy", "macro_f1")

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.description = f"tagging with {len(names):,} labels"

    def units(self, rows: Sequences) -> int:
        tags = _token_tags(rows)
        are_right = np.isin(tags, [IGNORE_INDEX, *range(len(self.names))]).all() and (rows.sizes == 1).all()
        require_labels(are_right, rows, f"{IGNORE_INDEX} or an integer from 0 to {len(self.names) - 1} for each token")
        return int((tags != IGNORE_INDEX).sum())

    def loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        tags = _token_tags(rows)
        labelled = tags != IGNORE_INDEX
        labels = paddle.to_tensor(tags[labelled])
        losses = token_losses(select_rows(outputs, labelled), labels, 0.0)
        return losses.nll.sum(), accuracy_counts(losses.best == labels)

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[RowExample]) -> list[OutputRecord]:
        predicted_by_row = rows.by_sequence(outputs.argmax(axis=1))
        tags_by_row = rows.by_sequence(_token_tags(rows))
        records = []
        for predicted, tags in zip(predicted_by_row, tags_by_row, strict=True):
            record: OutputRecord = {"prediction": [self.names[tag] for tag in predicted]}
            if (tags != IGNORE_INDEX).any():
                record["labels"] = [None if tag == IGNORE_INDEX else self.names[tag] for tag in tags]
            records.append(record)
        return records

    def predictions(self, outputs: np.ndarray, rows: Sequences) -> tuple[np.ndarray, np.ndarray]:
        return padded_runs(outputs, rows.lengths), rows.labels

    def scorer(self) -> Scorer:
        return TaggingScorer()
