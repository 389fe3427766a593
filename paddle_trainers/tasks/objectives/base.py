"""What a task supplies to TaskTrainer, and the parts that the tasks share."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.reference import token_losses
from paddle_trainers.totals import Totals

Tensor: TypeAlias = paddle.Tensor
Record = dict[str, Any]
Example = Mapping[str, Any] | None  # what one of our datasets knows of a row; None for any other dataset
HIDDEN = -1e30  # a logit that softmax gives no weight


class Objective:
    """`outputs` has a row for each sequence, or in span QA and tagging for each token."""

    description: str
    metrics: tuple[str, ...]  # those that evaluation can give, beside the loss
    batch_wide = False  # whether a row's loss depends on the other rows of its batch

    def units(self, rows: Sequences) -> int:
        """How many terms the loss is averaged over. Raises UserError for labels of the wrong form."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        """The sum of those terms, and the counts behind the accuracy. There is at least one."""
        raise NotImplementedError

    def records(self, outputs: np.ndarray, rows: Sequences, examples: Sequence[Example]) -> list[Record]:
        """Each row's prediction, with its label if it has one."""
        raise NotImplementedError

    def predictions(self, outputs: np.ndarray, rows: Sequences) -> tuple[np.ndarray, np.ndarray]:
        """The outputs and the labels as `predict` returns them."""
        return outputs, rows.labels

    def scorer(self) -> Any:
        raise NotImplementedError


class MeanScores:
    """Averages each score over the rows that have it."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()

    def add_scores(self, scores: Mapping[str, float]) -> None:
        for name, value in scores.items():
            self._sums[name] += value
            self._counts[name] += 1

    def result(self) -> dict[str, float]:
        return {name: total / self._counts[name] for name, total in self._sums.items()}


def by_group(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Runs of these sizes as rows, padded with -100."""
    real = np.arange(sizes.max()) < sizes[:, None]
    result = np.full((*real.shape, *values.shape[1:]), IGNORE_INDEX, np.float32)
    result[real] = values
    return result


def known(labels: np.ndarray) -> np.ndarray:
    """Which sequences have a label: NaN marks its absence among floats, and -100 among integers."""
    missing = np.isnan(labels) if labels.dtype.kind == "f" else labels == IGNORE_INDEX
    return ~missing.reshape(len(labels), -1).any(axis=1)


def require_labels(holds: Any, rows: Sequences, form: str) -> None:
    if not holds:
        raise UserError(
            f"Labels must be {form}, and a batch has {rows.labels.dtype} labels of shape {list(rows.labels.shape)} "
            f"that begin {rows.labels.ravel()[:8].tolist()}. Check the dataset."
        )


def select(values: Tensor, mask: np.ndarray) -> Tensor:
    return values if mask.all() else paddle.gather(values, paddle.to_tensor(np.flatnonzero(mask)))


def floats(values: np.ndarray) -> Tensor:
    return paddle.to_tensor(values.astype(np.float32))


def judged(right: np.ndarray) -> Totals:
    return Totals(judged=len(right), correct=int(right.sum()))


def binary_losses(logits: Tensor, labels: np.ndarray) -> Tensor:
    return paddle.nn.functional.softplus(logits) - logits * floats(labels)


def choice_loss(scores: Tensor, allowed: np.ndarray, targets: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """The summed cross-entropy of picking `targets` among the `allowed` columns, and where each beats all others."""
    logits = scores + floats(HIDDEN * ~allowed)
    values = logits.numpy()
    right = (values >= np.take_along_axis(values, targets[:, None], 1)).sum(axis=1) == 1
    return token_losses(logits, paddle.to_tensor(targets), 0.0).nll.sum(), right


def record(example: Example, label: Any, name: str = "label", **predicted: Any) -> Record:
    return {**(example["shown"] if example else {}), **predicted, **({} if label is None else {name: label})}
