"""A label for each token, and one choice among a row's sequences."""

from collections.abc import Sequence

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.reference import token_losses
from paddle_trainers.metrics.classification import label_scores
from paddle_trainers.tasks.objectives.base import (
    Example,
    MeanScores,
    Objective,
    Record,
    Tensor,
    by_group,
    choice_loss,
    judged,
    known,
    record,
    require_labels,
    select,
)
from paddle_trainers.totals import Totals


class _TagScorer:
    def __init__(self) -> None:
        self.pairs: list[tuple[list[str], list[str]]] = []

    def add(self, row: Record) -> None:
        pairs = zip(row["prediction"], row.get("labels", ()), strict=False)
        self.pairs += [([found], [wanted]) for found, wanted in pairs if wanted is not None]

    def result(self) -> dict[str, float]:
        return {"macro_f1": label_scores(*zip(*self.pairs, strict=True))["macro_f1"]} if self.pairs else {}


def _tags(rows: Sequences) -> np.ndarray:
    """Each token's label."""
    return rows.labels[np.arange(rows.labels.shape[1]) < rows.lengths[:, None]]


class Tagging(Objective):
    metrics = ("accuracy", "macro_f1")

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.description = list(names), f"tagging with {len(names):,} labels"

    def units(self, rows: Sequences) -> int:
        tags = _tags(rows)
        holds = np.isin(tags, [IGNORE_INDEX, *range(len(self.names))]).all() and (rows.sizes == 1).all()
        require_labels(holds, rows, f"{IGNORE_INDEX} or an integer from 0 to {len(self.names) - 1} for each token")
        return int((tags != IGNORE_INDEX).sum())

    def loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        labelled = (tags := _tags(rows)) != IGNORE_INDEX
        losses = token_losses(select(outputs, labelled), paddle.to_tensor(tags[labelled]), 0.0)
        return losses.nll.sum(), judged(losses.best.numpy() == tags[labelled])

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[Example]) -> list[Record]:
        records = []
        for best, tags in zip(rows.by_sequence(outputs.argmax(axis=1)), rows.by_sequence(_tags(rows)), strict=True):
            given = (
                [None if tag == IGNORE_INDEX else self.names[tag] for tag in tags]
                if tags.max() != IGNORE_INDEX
                else None
            )
            records.append(record(None, given, "labels", prediction=[self.names[tag] for tag in best]))
        return records

    def predictions(self, outputs: np.ndarray, rows: Sequences) -> tuple[np.ndarray, np.ndarray]:
        return by_group(outputs, rows.lengths), rows.labels

    def scorer(self) -> _TagScorer:
        return _TagScorer()


class _NoScores(MeanScores):
    def add(self, row: Record) -> None:
        """The accuracy comes with the loss."""


def _answers(rows: Sequences) -> np.ndarray:
    """Each row's label, which its sequences repeat; -100 if it has none."""
    return np.where(known(rows.labels), rows.labels, IGNORE_INDEX)[rows.sizes.cumsum() - rows.sizes].astype(np.int64)


class MultipleChoice(Objective):
    description, metrics = "multiple choice", ("accuracy",)

    def units(self, rows: Sequences) -> int:
        form = "the number of one of its sequences, for each row"
        require_labels(rows.labels.ndim == 1, rows, form)
        answers, labelled = _answers(rows), known(rows.labels)
        repeated = (rows.labels == np.repeat(answers, rows.sizes))[labelled].all()
        require_labels(
            repeated and ((answers == IGNORE_INDEX) | (answers >= 0) & (answers < rows.sizes)).all(), rows, form
        )
        return int((answers != IGNORE_INDEX).sum())

    def loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        numbers = np.flatnonzero((answers := _answers(rows)) != IGNORE_INDEX)
        targets = (rows.sizes.cumsum() - rows.sizes + answers)[numbers]
        total, right = choice_loss(outputs.reshape([1, -1]), numbers[:, None] == rows.row_numbers, targets)
        return total, judged(right)

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[Example]) -> list[Record]:
        return [
            record(
                None,
                None if answer == IGNORE_INDEX else answer,
                prediction=int(scores.argmax()),
                scores=scores.tolist(),
            )
            for scores, answer in zip(rows.by_row(outputs.ravel()), _answers(rows).tolist(), strict=True)
        ]

    def predictions(self, outputs: np.ndarray, rows: Sequences) -> tuple[np.ndarray, np.ndarray]:
        return by_group(outputs.ravel(), rows.sizes), _answers(rows)

    def scorer(self) -> _NoScores:
        return _NoScores()
