import numpy as np
import pytest

from paddle_trainers.framework import paddle
from paddle_trainers.runners.token_loss import run_in_chunks


@pytest.mark.parametrize("sizes", [[7], [3, 3, 1], [1, 6]])
def test_any_chunks_give_the_whole_loss_and_its_gradient(sizes):
    values = np.random.RandomState(0).normal(size=(7, 4)).astype("float32")
    labels = np.arange(7)
    x = paddle.to_tensor(values, stop_gradient=False)

    def chunk_loss(states, chunk_labels):
        loss = (states.sum(axis=1) * paddle.to_tensor(chunk_labels, "float32")).sum()
        loss.backward()
        return float(loss)

    losses = run_in_chunks(x * x, np.split(labels, np.cumsum(sizes)[:-1]), chunk_loss, backward=True)
    assert len(losses) == len(sizes)
    assert sum(losses) == pytest.approx((values**2).sum(axis=1) @ labels, rel=1e-5)
    np.testing.assert_allclose(x.grad.numpy(), 2 * values * labels[:, None], rtol=1e-5)
