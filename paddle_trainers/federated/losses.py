"""The loss over the vocabulary, and the contrastive loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.models.heads import unit_length
from paddle_trainers.runners.causal_lm import CPU_LOGITS
from paddle_trainers.totals import Totals

Tensor: TypeAlias = paddle.Tensor


@dataclass(frozen=True)
class TokenLoss:
    """The KL divergence from a target with 1 - e on the label, 0 on the pad token, and s = e / (V - 2) on each other.

    That is the kernel's cross-entropy with smoothing sV, + s (pad's logit - label's logit) - the target's entropy.
    """

    head: Callable[[Tensor], Tensor]
    size: int
    pad_id: int
    smoothing: float = 0.0

    def _chunk(self, states: Tensor, labels: np.ndarray, scale: float | None) -> Totals:
        logits, share = self.head(states), self.smoothing / (self.size - 2)
        ends, rest = paddle.to_tensor(np.column_stack([np.full_like(labels, self.pad_id), labels])), 0.0
        if share:
            pad, gold = paddle.index_sample(logits.detach(), ends).numpy().sum(axis=0, dtype=np.float64)
            entropy = -(1 - self.smoothing) * math.log(1 - self.smoothing) - self.smoothing * math.log(share)
            rest = share * (pad - gold) - entropy * len(labels)
        losses = kernels_for().cross_entropy(logits, paddle.to_tensor(labels), share * self.size, scale)
        if scale is not None:
            gradient = losses.gradient
            if share:
                rows = paddle.arange(len(labels)).unsqueeze(1).tile([1, 2])
                change = np.tile(np.array([share * scale, -share * scale], np.float32), (len(labels), 1))
                paddle.index_put_(gradient, (rows, ends), paddle.to_tensor(change), accumulate=True)
            paddle.autograd.backward(logits, gradient)
        objective, nll = (float(part.numpy().sum(dtype=np.float64)) for part in losses[:2])
        correct = int((losses.best.numpy() == labels).sum())
        return Totals(objective=float(objective + rest), nll=nll, judged=len(labels), correct=correct)

    def __call__(self, states: Tensor, labels: np.ndarray, scale: float | None) -> Totals:
        """The sums over the tokens. Unless `scale` is None, adds up the gradient of `scale` x the summed loss."""
        step, totals, gradients = max(1, CPU_LOGITS // self.size), Totals(), []
        for start in range(0, len(labels), step):
            part = states.detach()[start : start + step].clone()
            part.stop_gradient = scale is None
            totals += self._chunk(part, labels[start : start + step], scale)
            gradients.append(part.grad)
        if scale is not None:
            paddle.autograd.backward(states, paddle.concat(gradients))
        return totals


def contrastive_loss(own: Tensor, positives: np.ndarray, negatives: np.ndarray, temperature: float) -> Tensor:
    """The mean over rows of -log(e^pos / (e^pos + sum_j e^neg_j)), where each is a cosine over the temperature.

    `own` is [rows, width], and the peers' vectors are [peers, rows, width]. pos is with the mean of the positives.
    """
    others = paddle.to_tensor(np.concatenate([positives.mean(axis=0, keepdims=True), negatives]))
    scores = (unit_length(others) * unit_length(own)).sum(axis=-1) / temperature
    return (paddle.logsumexp(scores, axis=0) - scores[0]).mean()


@dataclass(frozen=True)
class Contrast:
    """A round's synthetic set, as states [M, L, width] and tokens [M, L], and the peers' vectors of it."""

    states: np.ndarray
    tokens: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray
    temperature: float = 1.0

    def loss(self, represent: Callable[[np.ndarray, np.ndarray], Tensor], rows: np.ndarray) -> Tensor:
        own = represent(self.states[rows], self.tokens[rows])
        return contrastive_loss(own, self.positives[:, rows], self.negatives[:, rows], self.temperature)
