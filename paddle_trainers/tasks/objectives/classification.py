"""One label a row, any number of them, or a number."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.reference import token_losses
from paddle_trainers.metrics.classification import correlations, label_scores
from paddle_trainers.tasks.objectives.base import (
    Example,
    Objective,
    Record,
    Tensor,
    binary_losses,
    floats,
    judged,
    known,
    record,
    require_labels,
    select,
)
from paddle_trainers.totals import Totals


class _Scorer:
    def __init__(self) -> None:
        self.pairs: list[tuple[Any, Any]] = []

    def add(self, row: Record) -> None:
        if "label" in row:
            self.pairs.append((row["prediction"], row["label"]))

    def result(self) -> dict[str, float]:
        if not self.pairs:
            return {}
        sides = zip(*self.pairs, strict=True)
        if isinstance(self.pairs[0][0], float):
            return correlations(*sides)
        if isinstance(self.pairs[0][0], list):
            return label_scores(*sides)
        scores = label_scores(*([[name] for name in side] for side in sides))
        return {name: scores[name] for name in SingleLabel.metrics}  # micro F1 would repeat the accuracy


class _Classification(Objective):
    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = list(names)

    def _fits(self, labels: np.ndarray) -> tuple[Any, str]:
        """Whether these labels have the right form, and that form in words."""
        raise NotImplementedError

    def _predicted(self, outputs: np.ndarray) -> Record:
        raise NotImplementedError

    def _plain(self, label: np.ndarray) -> Any:
        raise NotImplementedError

    def units(self, rows: Sequences) -> int:
        if count := int((labelled := known(rows.labels)).sum()):
            holds, form = self._fits(rows.labels[labelled].reshape(count, -1))
            require_labels(holds, rows, form)
        require_labels((rows.sizes == 1).all(), rows, "of rows that are one sequence each")
        return count

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[Example]) -> list[Record]:
        given = [
            self._plain(x) if is_known else None for x, is_known in zip(rows.labels, known(rows.labels), strict=True)
        ]
        return [
            record(example, example["label"] if example else label, **self._predicted(output))
            for output, label, example in zip(outputs, given, examples, strict=True)
        ]

    def scorer(self) -> _Scorer:
        return _Scorer()


class SingleLabel(_Classification):
    metrics: tuple[str, ...] = ("accuracy", "macro_f1")

    def __init__(self, names: Sequence[str], smoothing: float) -> None:
        super().__init__(names)
        self.smoothing, self.description = smoothing, f"single-label classification into {len(names):,} labels"

    def _fits(self, labels: np.ndarray) -> tuple[Any, str]:
        holds = (
            labels.dtype.kind != "f" and labels.shape[1] == 1 and 0 <= labels.min() <= labels.max() < len(self.names)
        )
        return holds, f"one integer a row, from 0 to {len(self.names) - 1}"

    def loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        labels = rows.labels[labelled := known(rows.labels)].ravel().astype(np.int64)
        losses = token_losses(select(outputs, labelled), paddle.to_tensor(labels), self.smoothing)
        return losses.objective.sum(), judged(losses.best.numpy() == labels) + Totals(nll=float(losses.nll.sum()))

    def _predicted(self, outputs: np.ndarray) -> Record:
        return {"prediction": self.names[outputs.argmax()], "probability": float(softmax(outputs).max())}

    def _plain(self, label: np.ndarray) -> str:
        return self.names[label.item()]


class MultiLabel(_Classification):
    metrics = ("accuracy", "macro_f1", "micro_f1")

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.description = f"multi-label classification with {len(names):,} labels"

    def _fits(self, labels: np.ndarray) -> tuple[Any, str]:
        holds = labels.shape[1] == len(self.names) and 0 <= labels.min() <= labels.max() <= 1
        return holds, f"{len(self.names)} numbers a row, from 0 to 1"

    def loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        logits = select(outputs, labelled := known(rows.labels))
        labels = rows.labels[labelled].reshape(logits.shape)
        right = ((logits.numpy() > 0) == (labels > 0.5)).all(axis=1)
        return binary_losses(logits, labels).sum() / len(self.names), judged(right)

    def _predicted(self, outputs: np.ndarray) -> Record:
        chances = dict(zip(self.names, expit(outputs).tolist(), strict=True))
        return {"prediction": self._plain(outputs > 0), "probabilities": chances}

    def _plain(self, label: np.ndarray) -> list[str]:
        return [self.names[number] for number in np.flatnonzero(label > 0.5)]


class Regression(_Classification):
    description, metrics = "regression", ("pearson", "spearman")

    def _fits(self, labels: np.ndarray) -> tuple[Any, str]:
        return labels.shape[1] == 1 and np.isfinite(labels).all(), "one finite number a row"

    def loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        errors = select(outputs, labelled := known(rows.labels)) - floats(rows.labels[labelled].reshape(-1, 1))
        return (errors * errors).sum(), Totals()

    def _predicted(self, outputs: np.ndarray) -> Record:
        return {"prediction": outputs.item()}

    def _plain(self, label: np.ndarray) -> float:
        return float(label.item())
