"""The reference of the `adafactor` op, and what it takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from paddle_trainers.framework import paddle

Tensor: TypeAlias = paddle.Tensor

_EPSILON = 1e-30


class AdafactorStep(NamedTuple):
    """One parameter's settings for one update. `clip` multiplies its gradient."""

    share: float  # of the squared gradient in the running averages
    rate: float
    decay: float
    clip: float = 1.0


def adafactor(weight: Tensor, gradient: Tensor, moments: Sequence[Tensor], step: AdafactorStep) -> None:
    """Updates the weight and the moments in place.

    A vector has one moment V. A matrix has the row means R and the column means C, and V = R C / mean(R). Then

        U = gradient / sqrt(V)
        weight = weight x (1 - rate x decay) - rate x U / max(1, RMS(U))
    """
    with paddle.no_grad():
        if step.clip != 1:
            gradient = gradient * step.clip
        make_update = _vector_update if len(moments) == 1 else _matrix_update
        update = make_update(gradient, moments, step)
        if step.decay:
            weight.scale_(1 - step.rate * step.decay)
        weight.subtract_(update)


def _clipping(sum_of_squares: Tensor, count: int) -> Tensor:
    """1 / max(1, RMS): the factor that holds an update's root mean square to 1."""
    return (sum_of_squares / count).clip(min=1.0).rsqrt()


def _average_in(average: Tensor, sample: Tensor, share: float) -> Tensor:
    """In place: average = (1 - share) x average + share x (sample + epsilon)."""
    return average.scale_(1 - share).add_(sample.scale(share, bias=share * _EPSILON))


def _vector_update(gradient: Tensor, moments: Sequence[Tensor], step: AdafactorStep) -> Tensor:
    update = gradient * _average_in(moments[0], gradient * gradient, step.share).rsqrt()
    return update * (_clipping((update * update).sum(), math.prod(gradient.shape)) * step.rate)


def _matrix_update(gradient: Tensor, moments: Sequence[Tensor], step: AdafactorStep) -> Tensor:
    """Reductions are matrix-vector products, which Paddle runs many times faster than `mean` on a CPU."""
    height, width = gradient.shape[-2:]
    squares = gradient * gradient
    rows = _average_in(moments[0], squares @ paddle.full([width, 1], 1 / width, gradient.dtype), step.share)
    columns = _average_in(moments[1], paddle.full([1, height], 1 / height, gradient.dtype) @ squares, step.share)
    row_factors = rows.rsqrt() * rows.mean(-2, keepdim=True).sqrt()
    # The sum of U squared, without U. The square of an untouched row's factor could overflow, so it is not formed.
    sum_of_squares = (squares.matmul(columns.reciprocal(), transpose_y=True) * row_factors * row_factors).sum()
    del squares
    row_factors = row_factors * (_clipping(sum_of_squares, math.prod(gradient.shape)) * step.rate)
    return (row_factors @ columns.rsqrt()).multiply_(gradient)
