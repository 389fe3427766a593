"""A row has a sequence for each choice, and is labelled with the number of the right one."""

from collections.abc import Sequence

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.tasks.objectives.base import Objective, RowExample
from paddle_trainers.tasks.objectives.labels import first_sequences, has_label, padded_runs, require_labels
from paddle_trainers.tasks.objectives.losses import (
    accuracy_counts,
    masked_cross_entropy,
)
from paddle_trainers.tasks.objectives.scorers import (
    NoScores,
)
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.totals import Totals


def _answers(rows: Sequences) -> np.ndarray:
    """Each row's label, which its sequences repeat; -100 if it has none."""
    labels = np.where(has_label(rows.labels), rows.labels, IGNORE_INDEX)
    return labels[first_sequences(rows)].astype(np.int64)


class MultipleChoice(Objective):
    """Cross-entropy over the scores of a row's sequences."""

    description = "multiple choice"
    metrics = ("accuracy",)

    def units(self, rows: Sequences) -> int:
        form = "the number of one of its sequences, for each row"
        require_labels(rows.labels.ndim == 1, rows, form)
        answers = _answers(rows)
        answered = answers != IGNORE_INDEX
        repeats_answer = rows.labels == np.repeat(answers, rows.sizes)
        in_range = (answers >= 0) & (answers < rows.sizes)
        require_labels(repeats_answer[has_label(rows.labels)].all() and in_range[answered].all(), rows, form)
        return int(answered.sum())

    def loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        answers = _answers(rows)
        answered_rows = np.flatnonzero(answers != IGNORE_INDEX)
        own_sequences = answered_rows[:, None] == rows.row_numbers
        targets = (first_sequences(rows) + answers)[answered_rows]
        total, is_correct = masked_cross_entropy(outputs.reshape([1, -1]), own_sequences, targets)
        return total, accuracy_counts(is_correct)

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[RowExample]) -> list[OutputRecord]:
        records = []
        for scores, answer in zip(rows.by_row(outputs.ravel()), _answers(rows).tolist(), strict=True):
            record: OutputRecord = {"prediction": int(scores.argmax()), "scores": scores.tolist()}
            if answer != IGNORE_INDEX:
                record["label"] = answer
            records.append(record)
        return records

    def predictions(self, outputs: np.ndarray, rows: Sequences) -> tuple[np.ndarray, np.ndarray]:
        return padded_runs(outputs.ravel(), rows.sizes), _answers(rows)

    def scorer(self) -> Scorer:
        return NoScores()
