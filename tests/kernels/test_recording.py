import numpy as np
import pytest

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import native
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.recording import NotReplayable, Recording


def halve_and_activate(x):
    ops = kernels_for()
    for _ in range(6):
        x = ops.scaled_sum(x, 0.5, ops.activate(x, "relu"))
    return x


def read_an_array(x):
    array = np.ones(x.shape, np.float32)
    out = native.empty(*x.shape)
    native.call("scaled_sum", *x.shape, array.ctypes.data, 1.0, None, out.data_ptr())
    return out


@paddle.no_grad()
def test_a_replay_takes_new_inputs_of_as_many_rows_or_fewer():
    kernels_for()
    replay = Recording(halve_and_activate, [paddle.ones([5, 19])]).replay()
    for rows in (5, 2):
        x = np.random.RandomState(rows).normal(size=(rows, 19)).astype("float32")
        assert replay(paddle.to_tensor(x)).numpy() == pytest.approx(x * np.where(x > 0, 1.5, 0.5) ** 6, rel=1e-5)
    with pytest.raises(ValueError, match="cannot take 6"):
        replay(paddle.ones([6, 19]))


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda x: halve_and_activate(x.tanh()), "plain Paddle operations: tanh"),
        (lambda x: kernels_for().dropout(x, 0.5, 1), "dropout"),
        (read_an_array, "may not last"),
    ],
)
@paddle.no_grad()
def test_what_a_replay_would_get_wrong_is_refused(run, reason):
    kernels_for()
    with pytest.raises(NotReplayable, match=reason):
        Recording(run, [paddle.ones([5, 19])]).replay()
