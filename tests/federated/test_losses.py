"""The losses, against small cases worked from their formulas."""

import math

import numpy as np
import pytest

from paddle_trainers.federated import losses
from paddle_trainers.framework import paddle


def test_the_contrastive_loss_of_a_worked_case():
    own = paddle.to_tensor([[2.0, 0.0], [0.0, 1.0]])
    positives = np.float32([[[6, 0], [0, 5]], [[0, 8], [0, 1]]])  # their means are (3, 4) and (0, 3)
    negatives = np.float32([[[0, 1], [1, 0]], [[-1, 0], [4, 3]]])
    # Cosines over 0.5: 1.2 against 0 and -2 in the first row, and 2 against 0 and 1.2 in the second.
    first = -math.log(math.exp(1.2) / (math.exp(1.2) + 1 + math.exp(-2)))
    second = -math.log(math.exp(2) / (math.exp(2) + 1 + math.exp(1.2)))
    assert float(losses.contrastive_loss(own, positives, negatives, 0.5)) == pytest.approx((first + second) / 2)
    assert float(losses.contrastive_loss(own, positives, negatives[:0], 0.5)) == 0


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_token_loss_is_the_divergence_from_the_smoothed_target(smoothing, monkeypatch):
    monkeypatch.setattr(losses, "CPU_LOGITS", 20)  # three chunks
    values = np.random.RandomState(0).randn(5, 7).astype("f")
    labels = np.array([1, 6, 3, 3, 0])
    pad = 2
    target = np.full((5, 7), smoothing / 5)
    target[:, pad] = 0
    target[range(5), labels] = 1 - smoothing
    chances = np.exp(values) / np.exp(values).sum(axis=1, keepdims=True)
    logits = paddle.to_tensor(values, stop_gradient=False)
    totals = losses.TokenLoss(lambda x: x * 1, 7, pad, smoothing)(logits * 1, labels, 0.25)
    assert totals.objective == pytest.approx((target * np.log(np.maximum(target, 1e-30) / chances)).sum(), rel=1e-5)
    assert totals.nll == pytest.approx(-np.log(chances[range(5), labels]).sum(), rel=1e-5)
    assert logits.grad.numpy() == pytest.approx(0.25 * (chances - target), abs=1e-6)
