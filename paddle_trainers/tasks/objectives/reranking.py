"""A row is one query joined with each of its documents, which are labelled 1 or 0."""

from collections.abc import Sequence

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.metrics.ranking import ranking_scores
from paddle_trainers.tasks.objectives.base import (
    Example,
    MeanScores,
    Objective,
    Record,
    Tensor,
    binary_losses,
    choice_loss,
    judged,
    known,
    record,
    require_labels,
    select,
)
from paddle_trainers.totals import Totals


class RankingScorer(MeanScores):
    """Only a query with a positive and a negative can be ranked well or badly."""

    def add(self, row: Record) -> None:
        if set(row.get("labels", ())) == {0, 1}:
            self.add_scores(ranking_scores(row["scores"], row["labels"]))


def check_roles(rows: Sequences) -> None:
    holds = rows.labels.ndim == 1 and np.isin(rows.labels[known(rows.labels)], (0, 1)).all()
    require_labels(holds, rows, f"1, 0 or {IGNORE_INDEX} for each sequence")


def contests(rows: Sequences, *, across_rows: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each positive's number, and which sequences it is chosen among: itself and its row's negatives.

    With `across_rows`, also all documents of the other rows. Without, a positive with no rival is left out.
    """
    positives, numbers = np.flatnonzero(rows.labels == 1), rows.row_numbers
    own = numbers[positives, None] == numbers
    allowed = np.where(own, rows.labels == 0, across_rows & known(rows.labels))
    kept = allowed.any(axis=1) | across_rows
    allowed[np.arange(len(positives)), positives] = True
    return positives[kept], allowed[kept]


def ranking_record(example: Example, scores: np.ndarray, labels: np.ndarray) -> Record:
    given = labels.astype(int).tolist() if known(labels).all() else None
    return record(example, given, "labels", scores=scores.tolist(), ranking=np.argsort(-scores, kind="stable").tolist())


class Pointwise(Objective):
    description, metrics = "reranking, with the pointwise loss", ("accuracy", "mrr", "ndcg")

    def units(self, rows: Sequences) -> int:
        check_roles(rows)
        return int(known(rows.labels).sum())

    def loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        scores, labels = select(outputs.flatten(), labelled := known(rows.labels)), rows.labels[labelled]
        return binary_losses(scores, labels).sum(), judged((scores.numpy() > 0) == labels)

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[Example]) -> list[Record]:
        return list(map(ranking_record, examples, rows.by_row(outputs.ravel()), rows.by_row(rows.labels)))

    def scorer(self) -> RankingScorer:
        return RankingScorer()


class Listwise(Pointwise):
    description = "reranking, with the listwise loss"

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature

    def units(self, rows: Sequences) -> int:
        check_roles(rows)
        return len(contests(rows, across_rows=False)[0])

    def loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        positives, allowed = contests(rows, across_rows=False)
        total, right = choice_loss(outputs.reshape([1, -1]) / self.temperature, allowed, positives)
        return total, judged(right)
