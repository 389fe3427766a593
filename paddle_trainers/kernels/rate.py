"""Measures how fast this rank multiplies matrices, as the limit that a step's FLOP rate is set against."""

import time
from functools import cache

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.projection import Projection


@cache
@paddle.no_grad()
def matmul_rate(dtype: str) -> float:
    """FLOP/s of the quickest of several large products, by Paddle's own operation or by ours."""
    size = 768 if paddle.get_device() == "cpu" else 8192
    x = paddle.ones([size, size], dtype)
    projections = [Projection(paddle.ones([size, size], dtype))]
    seconds = []
    for linear in (reference.linear, kernels_for(dtype).linear):
        for _ in range(10):
            start = time.perf_counter()
            float(linear(x, projections)[0, 0])  # reading a result waits for the device
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
