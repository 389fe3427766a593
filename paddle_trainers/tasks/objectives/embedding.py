"""Each text is embedded alone. A row is a pair with a float label, or a query and its documents labelled 1 or 0."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.models.heads import unit_length
from paddle_trainers.tasks.objectives.base import Objective, RowExample, new_record
from paddle_trainers.tasks.objectives.labels import are_floats, first_sequences, has_label, require_labels
from paddle_trainers.tasks.objectives.losses import (
    accuracy_counts,
    float_tensor,
    masked_cross_entropy,
    select_rows,
)
from paddle_trainers.tasks.objectives.reranking import check_relevance_labels, find_candidates, ranking_record
from paddle_trainers.tasks.objectives.scorers import (
    EmbeddingScorer,
)
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.totals import Totals


def _are_pairs(rows: Sequences) -> bool:
    return are_floats(rows.labels)


class _EmbeddingObjective(Objective):
    """The loss is the weighted sum of `_loss` on each Matryoshka prefix of the vectors, brought back to length 1."""

    def __init__(self, loss_type: str, settings: TaskSettings, width: int) -> None:
        self.loss_type = loss_type
        self.settings = settings
        self.description = f"embedding, with the {loss_type} loss"
        sizes = settings.matryoshka_sizes or [width]
        weights = settings.matryoshka_weights or [1.0] * len(sizes)
        self.weight_by_size = dict(sorted(zip(sizes, weights, strict=True)))
        self.prefix_sizes = [size for size in self.weight_by_size if size < width]

        metrics = ["pearson", "spearman"]
        for similarity in ["euclidean", "manhattan", *self.prefix_sizes]:
            metrics += [f"pearson_{similarity}", f"spearman_{similarity}"]
        self.metrics = (*metrics, "mrr", "ndcg", "mean_pos", "mean_neg", "margin")

    @abstractmethod
    def _loss(self, vectors: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        """The summed loss of vectors of length 1."""

    def loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        total = 0.0
        for size, weight in self.weight_by_size.items():
            vectors = unit_length(outputs[:, :size]) if size in self.prefix_sizes else outputs
            part, counts = self._loss(vectors, rows)
            total = total + weight * part
        return total, counts  # The accuracy is that of the longest vectors.

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[RowExample]) -> list[OutputRecord]:
        records = []
        for example, vectors, labels in zip(examples, rows.by_row(outputs), rows.by_row(rows.labels), strict=True):
            if len(vectors) == 1:
                records.append(new_record(example) | {"embedding": vectors[0].tolist()})
            elif _are_pairs(rows):
                records.append(self._pair_record(example, vectors, labels[0]))
            else:
                records.append(ranking_record(example, vectors[1:] @ vectors[0], labels[1:]))
        return records

    def _pair_record(self, example: RowExample, vectors: np.ndarray, label: float) -> OutputRecord:
        first, second = vectors.astype(np.float64)
        similarities = {"euclidean": -np.linalg.norm(first - second), "manhattan": -np.abs(first - second).sum()}
        for size in self.prefix_sizes:
            norms = np.linalg.norm(first[:size]) * np.linalg.norm(second[:size])
            similarities[str(size)] = first[:size] @ second[:size] / max(norms, 1e-24)
        record = new_record(example)
        record["similarity"] = float(first @ second)
        record["similarities"] = similarities
        if example and example["label"] is not None:
            record["label"] = example["label"]
        elif not example and not np.isnan(label):
            record["label"] = float(label)
        return record

    def scorer(self) -> Scorer:
        return EmbeddingScorer()


class PairLoss(_EmbeddingObjective):
    """A loss on each pair's cosine c and label y. With the distance d = 1 - c:

    - cosine: (c - y)²
    - contrastive: (y * d² + (1 - y) * max(0, margin - d)²) / 2
    - online_contrastive: twice that, for the batch's hard pairs only
    """

    def __init__(self, loss_type: str, settings: TaskSettings, width: int) -> None:
        super().__init__(loss_type, settings, width)
        self.batch_wide = loss_type == "online_contrastive"

    def units(self, rows: Sequences) -> int:
        if not _are_pairs(rows):
            return 0
        labels = rows.labels[has_label(rows.labels)]
        if not len(labels):
            return 0
        require_labels((rows.sizes == 2).all() and labels.ndim == 1, rows, "one number for each row of two sequences")
        if self.loss_type == "cosine":
            require_labels((np.abs(labels) <= 1).all(), rows, "from -1 to 1")
        else:
            require_labels(np.isin(labels, (0, 1)).all(), rows, "0 or 1")
        return len(labels) // 2

    def _loss(self, vectors: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        labelled = has_label(rows.labels)
        labels = rows.labels[labelled][::2]  # Both sequences of a pair have its label.
        pairs = select_rows(vectors, labelled).reshape([-1, 2, vectors.shape[1]])
        first, second = pairs.unbind(1)
        cosines = (first * second).sum(-1)
        if self.loss_type == "cosine":
            return (cosines - float_tensor(labels)).square().sum(), Totals()

        distances = 1 - cosines
        alike = labels == 1
        shortfalls = paddle.nn.functional.relu(self.settings.contrastive_margin - distances)
        weights = _hard_pairs(distances.numpy(), alike) if self.loss_type == "online_contrastive" else 0.5
        positive_terms = distances.square() * float_tensor(weights * alike)
        negative_terms = shortfalls.square() * float_tensor(weights * ~alike)
        return (positive_terms + negative_terms).sum(), Totals()


def _hard_pairs(distances: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """1 for positives farther than the nearest negative, and for negatives nearer than the farthest positive.

    Where the other class has under two pairs, the threshold is this class's own mean.
    """
    positives = distances[alike]
    negatives = distances[~alike]
    hard = np.zeros(len(alike))
    if len(positives):
        threshold = negatives.min() if len(negatives) > 1 else positives.mean()
        hard[alike] = positives > threshold
    if len(negatives):
        threshold = positives.max() if len(positives) > 1 else negatives.mean()
        hard[~alike] = negatives < threshold
    return hard


class InfoNce(_EmbeddingObjective):
    """Cross-entropy of each positive among its query's negatives, on cosine / temperature."""

    def __init__(self, settings: TaskSettings, width: int) -> None:
        super().__init__("infonce", settings, width)
        self.metrics = (*self.metrics, "accuracy")
        self.batch_wide = settings.in_batch_negatives
        self.temperature = settings.loss_temperature or 0.1

    def units(self, rows: Sequences) -> int:
        if _are_pairs(rows):
            return 0
        check_relevance_labels(rows)
        labelled_queries = has_label(rows.labels)[first_sequences(rows)]
        require_labels(not labelled_queries.any(), rows, "-100 for a row's query")
        return len(find_candidates(rows, across_rows=self.batch_wide).positives)

    def _loss(self, vectors: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        positives, allowed = find_candidates(rows, across_rows=self.batch_wide)
        query_indices = first_sequences(rows)[rows.row_numbers[positives]]
        queries = paddle.gather(vectors, paddle.to_tensor(query_indices))
        cosines = paddle.matmul(queries, vectors, transpose_y=True)
        margin = self.settings.false_negative_margin
        if margin is not None:
            values = cosines.numpy()
            positive_values = np.take_along_axis(values, positives[:, None], axis=1)
            allowed &= values <= positive_values + margin
        total, is_correct = masked_cross_entropy(cosines / self.temperature, allowed, positives)
        return total, accuracy_counts(is_correct)
