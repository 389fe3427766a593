"""Each text is embedded alone. A row is a pair with a float label, or a query and its documents labelled 1 or 0."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.metrics.classification import correlations
from paddle_trainers.models.heads import unit_length
from paddle_trainers.tasks.objectives.base import (
    Example,
    Objective,
    Record,
    Tensor,
    choice_loss,
    floats,
    judged,
    known,
    record,
    require_labels,
    select,
)
from paddle_trainers.tasks.objectives.reranking import RankingScorer, check_roles, contests, ranking_record
from paddle_trainers.totals import Totals


class _Scorer(RankingScorer):
    def __init__(self) -> None:
        super().__init__()
        self.similarities: dict[str, list[float]] = defaultdict(list)
        self.labels: list[float] = []

    def add(self, row: Record) -> None:
        super().add(row)
        if "label" in row:
            self.labels.append(row["label"])
            self.similarities[""].append(row["similarity"])
            for name, value in row["similarities"].items():
                self.similarities[f"_{name}"].append(value)
        if 1 in row.get("labels", ()):
            scores, positive = np.array(row["scores"]), np.array(row["labels"]) == 1
            self.add_scores({"mean_pos": (near := scores[positive].mean())})
            if not positive.all():
                self.add_scores({"mean_neg": scores[~positive].mean(), "margin": near - scores[~positive].max()})

    def result(self) -> dict[str, float]:
        scores = {name: float(value) for name, value in super().result().items()}
        for suffix, values in self.similarities.items():
            scores |= {name + suffix: value for name, value in correlations(values, self.labels).items()}
        return scores


def _are_pairs(rows: Sequences) -> bool:
    return rows.labels.dtype.kind == "f"


class _Embedding(Objective):
    """The loss is the weighted sum of `_loss` on each Matryoshka prefix of the vectors, brought back to length 1."""

    def __init__(self, loss: str, settings: TaskSettings, width: int) -> None:
        self.name, self.settings, self.description = loss, settings, f"embedding, with the {loss} loss"
        sizes = settings.matryoshka_sizes or [width]
        self.weights = dict(sorted(zip(sizes, settings.matryoshka_weights or [1.0] * len(sizes), strict=True)))
        self.prefixes = [size for size in self.weights if size < width]
        suffixes = ["", "_euclidean", "_manhattan", *(f"_{size}" for size in self.prefixes)]
        self.metrics = (*(name + suffix for suffix in suffixes for name in ("pearson", "spearman")), "mrr", "ndcg")
        self.metrics += ("mean_pos", "mean_neg", "margin", *(["accuracy"] if loss == "infonce" else []))

    def _loss(self, vectors: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        raise NotImplementedError

    def loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        total = 0.0
        for size, weight in self.weights.items():
            part, counts = self._loss(unit_length(outputs[:, :size]) if size in self.prefixes else outputs, rows)
            total = total + weight * part
        return total, counts

    def _pair_record(self, example: Example, vectors: np.ndarray, label: float) -> Record:
        first, second = vectors.astype(np.float64)
        others = {"euclidean": -np.linalg.norm(first - second), "manhattan": -np.abs(first - second).sum()}
        for size in self.prefixes:
            lengths = np.linalg.norm(first[:size]) * np.linalg.norm(second[:size])
            others[str(size)] = first[:size] @ second[:size] / max(lengths, 1e-24)
        given = example["label"] if example else None if np.isnan(label) else float(label)
        return record(example, given, similarity=float(first @ second), similarities=others)

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[Example]) -> list[Record]:
        records = []
        for example, vectors, labels in zip(examples, rows.by_row(outputs), rows.by_row(rows.labels), strict=True):
            if len(vectors) == 1:
                records.append(record(example, None, embedding=vectors[0].tolist()))
            elif _are_pairs(rows):
                records.append(self._pair_record(example, vectors, labels[0]))
            else:
                records.append(ranking_record(example, vectors[1:] @ vectors[0], labels[1:]))
        return records

    def scorer(self) -> _Scorer:
        return _Scorer()


class PairLoss(_Embedding):
    """cosine, contrastive or online_contrastive."""

    def __init__(self, loss: str, settings: TaskSettings, width: int) -> None:
        super().__init__(loss, settings, width)
        self.batch_wide = loss == "online_contrastive"

    def units(self, rows: Sequences) -> int:
        if not _are_pairs(rows) or not len(labels := rows.labels[known(rows.labels)]):
            return 0
        require_labels((rows.sizes == 2).all() and labels.ndim == 1, rows, "one number for each row of two sequences")
        in_range = np.abs(labels) <= 1 if self.name == "cosine" else np.isin(labels, (0, 1))
        require_labels(in_range.all(), rows, "from -1 to 1" if self.name == "cosine" else "0 or 1")
        return len(labels) // 2

    def _loss(self, vectors: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        first, second = select(vectors, labelled := known(rows.labels)).reshape([-1, 2, vectors.shape[1]]).unbind(1)
        cosines, labels = (first * second).sum(-1), rows.labels[labelled][::2]
        if self.name == "cosine":
            return (cosines - floats(labels)).square().sum(), Totals()
        distances, alike = 1 - cosines, labels == 1
        shortfalls = paddle.nn.functional.relu(self.settings.contrastive_margin - distances)
        weights = _hard_pairs(distances.numpy(), alike) if self.batch_wide else 0.5
        terms = distances.square() * floats(weights * alike) + shortfalls.square() * floats(weights * ~alike)
        return terms.sum(), Totals()


def _hard_pairs(distances: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """Positives farther than the nearest negative, and negatives nearer than the farthest positive.

    Where the other class has under two pairs, the bar is this class's own mean.
    """
    near, far, hard = distances[alike], distances[~alike], np.zeros(len(alike))
    if len(near):
        hard[alike] = near > (far.min() if len(far) > 1 else near.mean())
    if len(far):
        hard[~alike] = far < (near.max() if len(near) > 1 else far.mean())
    return hard


class InfoNce(_Embedding):
    def __init__(self, settings: TaskSettings, width: int) -> None:
        super().__init__("infonce", settings, width)
        self.batch_wide = settings.in_batch_negatives

    def units(self, rows: Sequences) -> int:
        if _are_pairs(rows):
            return 0
        check_roles(rows)
        require_labels(not known(rows.labels)[rows.sizes.cumsum() - rows.sizes].any(), rows, "-100 for a row's query")
        return len(contests(rows, across_rows=self.batch_wide)[0])

    def _loss(self, vectors: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        positives, allowed = contests(rows, across_rows=self.batch_wide)
        queries = (rows.sizes.cumsum() - rows.sizes)[rows.row_numbers[positives]]
        cosines = paddle.matmul(paddle.gather(vectors, paddle.to_tensor(queries)), vectors, transpose_y=True)
        if (margin := self.settings.false_negative_margin) is not None:
            values = cosines.numpy()
            allowed &= values <= np.take_along_axis(values, positives[:, None], 1) + margin
        total, right = choice_loss(cosines / (self.settings.loss_temperature or 0.1), allowed, positives)
        return total, judged(right)
