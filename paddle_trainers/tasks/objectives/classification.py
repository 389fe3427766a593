"""One label a row, any number of them, or a number."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy.special import expit, softmax

from paddle_trainers import sums
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.reference import token_losses
from paddle_trainers.tasks.objectives.base import Objective, RowExample, new_record
from paddle_trainers.tasks.objectives.labels import are_floats, has_label, require_labels
from paddle_trainers.tasks.objectives.losses import (
    accuracy_counts,
    binary_cross_entropy,
    float_tensor,
    select_rows,
)
from paddle_trainers.tasks.objectives.scorers import (
    MultiLabelScorer,
    RegressionScorer,
    SingleLabelScorer,
)
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.totals import Totals


class _Classification(Objective):
    """A row is one sequence."""

    @abstractmethod
    def _check_labels(self, labels: np.ndarray, rows: Sequences) -> None:
        """`labels` is [labelled rows, numbers]."""

    @abstractmethod
    def _predict(self, output: np.ndarray) -> OutputRecord:
        """One row's `prediction`, and how sure it is."""

    @abstractmethod
    def _decode_label(self, label: np.ndarray) -> str | list[str] | float:
        """One row's label as a record shows it."""

    def units(self, rows: Sequences) -> int:
        labels = rows.labels[has_label(rows.labels)]
        if len(labels):
            self._check_labels(labels.reshape(len(labels), -1), rows)
        require_labels((rows.sizes == 1).all(), rows, "of rows that are one sequence each")
        return len(labels)

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[RowExample]) -> list[OutputRecord]:
        records = []
        for output, label, labelled, example in zip(
            outputs, rows.labels, has_label(rows.labels), examples, strict=True
        ):
            record = new_record(example) | self._predict(output)
            if example and example["label"] is not None:
                record["label"] = example["label"]
            elif not example and labelled:
                record["label"] = self._decode_label(label)
            records.append(record)
        return records


class SingleLabel(_Classification):
    """Cross-entropy, with label smoothing."""

    metrics = ("accuracy", "macro_f1")

    def __init__(self, names: Sequence[str], smoothing: float) -> None:
        self.names = list(names)
        self.smoothing = smoothing
        self.description = f"single-label classification into {len(names):,} labels"

    def _check_labels(self, labels: np.ndarray, rows: Sequences) -> None:
        one_integer = not are_floats(labels) and labels.shape[1] == 1
        in_range = one_integer and labels.min() >= 0 and labels.max() < len(self.names)
        require_labels(in_range, rows, f"one integer a row, from 0 to {len(self.names) - 1}")

    def loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        labelled = has_label(rows.labels)
        labels = paddle.to_tensor(rows.labels[labelled].ravel().astype(np.int64))
        losses = token_losses(select_rows(outputs, labelled), labels, self.smoothing)
        return losses.objective.sum(), accuracy_counts(losses.best == labels) + Totals(nll=sums.total(losses.nll))

    def _predict(self, output: np.ndarray) -> OutputRecord:
        return {"prediction": self.names[output.argmax()], "probability": float(softmax(output).max())}

    def _decode_label(self, label: np.ndarray) -> str:
        return self.names[label.item()]

    def scorer(self) -> Scorer:
        return SingleLabelScorer()


class MultiLabel(_Classification):
    """Binary cross-entropy, averaged over a row's labels. A row is correct if all of them are."""

    metrics = ("accuracy", "macro_f1", "micro_f1")

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.description = f"multi-label classification with {len(names):,} labels"

    def _check_labels(self, labels: np.ndarray, rows: Sequences) -> None:
        are_right = labels.shape[1] == len(self.names) and labels.min() >= 0 and labels.max() <= 1
        require_labels(are_right, rows, f"{len(self.names)} numbers a row, from 0 to 1")

    def loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        labelled = has_label(rows.labels)
        logits = select_rows(outputs, labelled)
        labels = rows.labels[labelled].reshape(logits.shape)
        is_correct = ((logits > 0) == paddle.to_tensor(labels > 0.5)).all(axis=1)
        return binary_cross_entropy(logits, labels).sum() / len(self.names), accuracy_counts(is_correct)

    def _predict(self, output: np.ndarray) -> OutputRecord:
        probabilities = dict(zip(self.names, expit(output).tolist(), strict=True))
        return {"prediction": self._decode_label(output > 0), "probabilities": probabilities}

    def _decode_label(self, label: np.ndarray) -> list[str]:
        return [self.names[index] for index in np.flatnonzero(label > 0.5)]

    def scorer(self) -> Scorer:
        return MultiLabelScorer()


class Regression(_Classification):
    """Squared error."""

    description = "regression"
    metrics = ("pearson", "spearman")

    def _check_labels(self, labels: np.ndarray, rows: Sequences) -> None:
        require_labels(labels.shape[1] == 1 and np.isfinite(labels).all(), rows, "one finite number a row")

    def loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        labelled = has_label(rows.labels)
        errors = select_rows(outputs, labelled) - float_tensor(rows.labels[labelled].reshape(-1, 1))
        return (errors * errors).sum(), Totals()

    def _predict(self, output: np.ndarray) -> OutputRecord:
        return {"prediction": output.item()}

    def _decode_label(self, label: np.ndarray) -> float:
        return float(label.item())

    def scorer(self) -> Scorer:
        return RegressionScorer()
