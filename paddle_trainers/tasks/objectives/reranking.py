"""A row is one query joined with each of its documents, which are labelled 1 or 0."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.tasks.objectives.base import Objective, RowExample, new_record
from paddle_trainers.tasks.objectives.labels import has_label, require_labels
from paddle_trainers.tasks.objectives.losses import (
    accuracy_counts,
    binary_cross_entropy,
    float_tensor,
    masked_cross_entropy,
    select_rows,
)
from paddle_trainers.tasks.objectives.scorers import (
    RankingScorer,
)
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.totals import Totals


class Candidates(NamedTuple):
    """What a softmax over documents chooses from."""

    positives: np.ndarray  # The index of each positive's sequence.
    allowed: np.ndarray  # [positives, sequences]: which sequences it is chosen among.


def check_relevance_labels(rows: Sequences) -> None:
    are_right = rows.labels.ndim == 1 and np.isin(rows.labels[has_label(rows.labels)], (0, 1)).all()
    require_labels(are_right, rows, f"1, 0 or {IGNORE_INDEX} for each sequence")


def find_candidates(rows: Sequences, *, across_rows: bool) -> Candidates:
    """Each positive is chosen among itself and its row's negatives.

    With `across_rows`, also among all documents of the other rows. Without, a positive with no negative is left out.
    """
    positives = np.flatnonzero(rows.labels == 1)
    row_numbers = rows.row_numbers
    same_row = row_numbers[positives, None] == row_numbers
    allowed = same_row & (rows.labels == 0)
    if across_rows:
        allowed |= ~same_row & has_label(rows.labels)
    else:
        has_negative = allowed.any(axis=1)
        positives = positives[has_negative]
        allowed = allowed[has_negative]
    allowed[np.arange(len(positives)), positives] = True
    return Candidates(positives, allowed)


def ranking_record(example: RowExample, scores: np.ndarray, labels: np.ndarray) -> OutputRecord:
    record = new_record(example)
    record["scores"] = scores.tolist()
    record["ranking"] = np.argsort(-scores, kind="stable").tolist()
    if has_label(labels).all():
        record["labels"] = labels.astype(int).tolist()
    return record


class _Reranking(Objective):
    metrics = ("accuracy", "mrr", "ndcg")

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[RowExample]) -> list[OutputRecord]:
        by_row = zip(examples, rows.by_row(outputs.ravel()), rows.by_row(rows.labels), strict=True)
        return [ranking_record(example, scores, labels) for example, scores, labels in by_row]

    def scorer(self) -> Scorer:
        return RankingScorer()


class Pointwise(_Reranking):
    """Binary cross-entropy of each document's score."""

    description = "reranking, with the pointwise loss"

    def units(self, rows: Sequences) -> int:
        check_relevance_labels(rows)
        return int(has_label(rows.labels).sum())

    def loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        labelled = has_label(rows.labels)
        scores = select_rows(outputs.flatten(), labelled)
        labels = rows.labels[labelled]
        is_correct = (scores > 0).astype("float32") == float_tensor(labels)
        return binary_cross_entropy(scores, labels).sum(), accuracy_counts(is_correct)


class Listwise(_Reranking):
    """Cross-entropy of each positive among its row's negatives, on score / temperature."""

    description = "reranking, with the listwise loss"

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature

    def units(self, rows: Sequences) -> int:
        check_relevance_labels(rows)
        return len(find_candidates(rows, across_rows=False).positives)

    def loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        positives, allowed = find_candidates(rows, across_rows=False)
        total, is_correct = masked_cross_entropy(outputs.reshape([1, -1]) / self.temperature, allowed, positives)
        return total, accuracy_counts(is_correct)
