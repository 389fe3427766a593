"""Measures how fast this rank multiplies matrices, as the limit that a step's FLOP rate is set against."""

import time
from functools import cache

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.projection import Projection, activation_dtype

_SIZES = (768, 2048, 4096, 8192)
_LONG_ENOUGH_SECONDS = 0.002  # for a product to outweigh the cost of starting it


@cache
@paddle.no_grad()
def matmul_rate(dtype: str) -> float:
    """FLOP/s of the quickest of several large products, by Paddle's own operation or by ours."""
    rate = 0.0
    for size in _SIZES:
        seconds = _quickest_product(size, dtype)
        rate = max(rate, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH_SECONDS or paddle.get_device() == "cpu":
            break
    return rate


def _quickest_product(size: int, dtype: str) -> float:
    x = paddle.ones([size, size], activation_dtype(dtype))
    projections = [Projection(paddle.ones_like(x))]
    seconds = []
    for linear in {reference.linear, kernels_for(dtype).linear}:
        for _ in range(10):
            start = time.perf_counter()
            float(linear(x, projections)[0, 0])  # reading a result waits for the device
            seconds.append(time.perf_counter() - start)
    return min(seconds)
