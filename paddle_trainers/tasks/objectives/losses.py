"""The pieces that the objectives build their losses from."""

import numpy as np

from paddle_trainers import sums
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.reference import token_losses
from paddle_trainers.totals import Totals

_MASKED_LOGIT = -1e30


def select_rows(values: paddle.Tensor, mask: np.ndarray) -> paddle.Tensor:
    if mask.all():
        return values
    return paddle.gather(values, paddle.to_tensor(np.flatnonzero(mask)))


def float_tensor(values: np.ndarray) -> paddle.Tensor:
    return paddle.to_tensor(values.astype(np.float32))


def accuracy_counts(is_correct: paddle.Tensor) -> Totals:
    return Totals(judged=len(is_correct), correct=sums.total(is_correct))


def binary_cross_entropy(logits: paddle.Tensor, labels: np.ndarray) -> paddle.Tensor:
    """For each logit x with label y: log(1 + exp(x)) - x * y."""
    return paddle.nn.functional.softplus(logits) - logits * float_tensor(labels)


def masked_cross_entropy(
    scores: paddle.Tensor, allowed: np.ndarray, targets: np.ndarray
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The summed cross-entropy of picking `targets` among the `allowed` columns, and where each beats all others."""
    logits = scores + float_tensor(_MASKED_LOGIT * ~allowed)
    classes = paddle.to_tensor(targets)
    values = logits.detach()
    is_correct = (values >= paddle.index_sample(values, classes.unsqueeze(1))).sum(axis=1) == 1
    losses = token_losses(logits, classes, 0.0)
    return losses.nll.sum(), is_correct
