"""The loss over the vocabulary, and the contrastive loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.models.heads import unit_length
from paddle_trainers.runners.token_loss import CPU_LOGITS, backward_from_logits, run_in_chunks
from paddle_trainers.totals import Totals

Tensor: TypeAlias = paddle.Tensor


@dataclass(frozen=True)
class TokenLoss:
    """The KL divergence from a target with 1 - e on the label, 0 on the pad token, and s = e / (V - 2) on each other.

    e is `smoothing`. That is the kernel's cross-entropy with smoothing sV, plus the correction
    s (pad's logit - label's logit) - the target's entropy.
    """

    head: Callable[[Tensor], Tensor]
    vocab_size: int
    pad_id: int
    smoothing: float = 0.0

    def __call__(self, states: Tensor, labels: np.ndarray, scale: float | None) -> Totals:
        """The sums over the tokens. Unless `scale` is None, adds up the gradient of `scale` x the summed loss."""
        chunk_size = max(1, CPU_LOGITS // self.vocab_size)
        label_chunks = [labels[start : start + chunk_size] for start in range(0, len(labels), chunk_size)]
        chunk_loss = partial(self._chunk_loss, scale=scale)
        return sum(run_in_chunks(states, label_chunks, chunk_loss, backward=scale is not None), Totals())

    @property
    def _other_weight(self) -> float:
        """s: the target's weight on a token that is neither the label nor the pad token."""
        return self.smoothing / (self.vocab_size - 2)

    def _chunk_loss(self, states: Tensor, labels: np.ndarray, scale: float | None) -> Totals:
        logits = self.head(states)
        correction = self._correction(logits, labels) if self.smoothing else 0.0  # the kernel may overwrite the logits
        kernel_smoothing = self._other_weight * self.vocab_size
        losses = kernels_for().cross_entropy(logits, paddle.to_tensor(labels), kernel_smoothing, scale)
        if scale is not None:
            if self.smoothing:
                self._add_correction_gradient(losses.gradient, labels, scale)
            backward_from_logits(logits, losses.gradient)
        return Totals(
            objective=float(losses.objective.numpy().sum(dtype=np.float64) + correction),
            nll=float(losses.nll.numpy().sum(dtype=np.float64)),
            judged=len(labels),
            correct=int((losses.best.numpy() == labels).sum()),
        )

    def _pad_and_label_ids(self, labels: np.ndarray) -> Tensor:
        return paddle.to_tensor(np.column_stack([np.full_like(labels, self.pad_id), labels]))

    def _correction(self, logits: Tensor, labels: np.ndarray) -> float:
        """What the divergence has beyond the kernel's cross-entropy, summed over the tokens."""
        picked = paddle.index_sample(logits.detach(), self._pad_and_label_ids(labels))
        pad_logits, label_logits = picked.numpy().sum(axis=0, dtype=np.float64)
        label_weight = 1 - self.smoothing
        entropy = -label_weight * math.log(label_weight) - self.smoothing * math.log(self._other_weight)
        return self._other_weight * (pad_logits - label_logits) - entropy * len(labels)

    def _add_correction_gradient(self, gradient: Tensor, labels: np.ndarray, scale: float) -> None:
        rows = paddle.arange(len(labels)).unsqueeze(1).tile([1, 2])
        slope = self._other_weight * scale
        change = np.tile(np.array([slope, -slope], np.float32), (len(labels), 1))
        paddle.index_put_(gradient, (rows, self._pad_and_label_ids(labels)), paddle.to_tensor(change), accumulate=True)


def contrastive_loss(own: Tensor, positives: np.ndarray, negatives: np.ndarray, temperature: float) -> Tensor:
    """The mean over rows of -log(e^pos / (e^pos + sum_j e^neg_j)), where each is a cosine over the temperature.

    `own` is [rows, width], and the peers' vectors are [peers, rows, width]. pos is with the mean of the positives.
    """
    positive = positives.mean(axis=0, keepdims=True)
    others = paddle.to_tensor(np.concatenate([positive, negatives]))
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
    weight: float = 1.0  # of the term, beside the task's loss

    def loss(self, represent: Callable[[np.ndarray, np.ndarray], Tensor], rows: np.ndarray) -> Tensor:
        own = represent(self.states[rows], self.tokens[rows])
        return contrastive_loss(own, self.positives[:, rows], self.negatives[:, rows], self.temperature)
