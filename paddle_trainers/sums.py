"""Sums that stay on the device until they are needed, since every read makes the host wait for it."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from paddle_trainers.framework import paddle

Sum: TypeAlias = float | paddle.Tensor  # a number, or a float64 scalar on the device


def total(values: paddle.Tensor) -> Sum:
    """Of all the elements. On a CPU there is nothing to wait for, and it is a number at once."""
    if values.place.is_cpu_place():
        return float(values.numpy().sum(dtype=np.float64))
    return values.detach().astype("float64").sum()


def as_tensor(sums: Sequence[Sum]) -> paddle.Tensor:
    """One float64 vector, made with one upload."""
    numbers = paddle.to_tensor([0.0 if paddle.is_tensor(each) else each for each in sums], dtype="float64")
    if not any(map(paddle.is_tensor, sums)):
        return numbers
    zero = paddle.zeros([], "float64")
    return numbers + paddle.stack([each if paddle.is_tensor(each) else zero for each in sums])


def read(sums: Sequence[Sum]) -> list[float]:
    """As numbers, with one read at most."""
    if any(map(paddle.is_tensor, sums)):
        return as_tensor(sums).tolist()
    return list(sums)
