"""Adafactor (Shazeer and Stern, 2018), as `transformers` runs it with no relative step and no parameter scaling."""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle

ProgramBlock: TypeAlias = paddle.base.framework.Block  # Paddle's hooks take one, and ours ignore it

_EPSILON = 1e-30
_DECAY_RATE = -0.8


def _clipping(sum_of_squares: paddle.Tensor, count: int) -> paddle.Tensor:
    """1 / max(1, RMS): the factor that holds an update's root mean square to 1."""
    return (sum_of_squares / count).clip(min=1.0).rsqrt()


def _average_in(average: paddle.Tensor, sample: paddle.Tensor, share: float) -> paddle.Tensor:
    """In place: average = (1 - share) x average + share x (sample + epsilon)."""
    return average.scale_(1 - share).add_(sample.scale(share, bias=share * _EPSILON))


class Adafactor(paddle.optimizer.Optimizer):
    """Keeps n + m numbers for an n x m weight, where AdamW keeps 2nm.

    At a parameter's step t, the squared gradient enters running averages with the share t ** -0.8. A matrix keeps
    only their row means R and column means C, and takes V = R C / mean(R); a vector keeps V itself. Then

        U = gradient / sqrt(V)
        weight = weight x (1 - rate x weight_decay) - rate x U / max(1, RMS(U))

    Since mean(R) = mean(C), a transposed weight gets the transposed update.

    `apply_decay_param_fun` takes a parameter's `name`, and `multi_precision` keeps float32 copies of 16-bit
    weights, both as for AdamW.
    """

    def __init__(
        self,
        learning_rate: float | paddle.optimizer.lr.LRScheduler,
        parameters: Iterable[paddle.Tensor],
        weight_decay: float = 0.0,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: paddle.nn.clip.ClipGradBase | None = None,
        *,
        multi_precision: bool = False,
    ) -> None:
        super().__init__(learning_rate, parameters, grad_clip=grad_clip)
        if any(isinstance(parameter, dict) for parameter in self._parameter_list):
            raise UserError(
                "Adafactor takes a list of parameters, not groups. Choose what decays with apply_decay_param_fun, "
                "and scale a parameter's rate with its optimize_attr['learning_rate']."
            )
        if not weight_decay >= 0:
            raise UserError(f"weight_decay is {weight_decay}. Make it 0 or more.")
        self._weight_decay = weight_decay
        self._apply_decay_param_fun = apply_decay_param_fun
        self._multi_precision = multi_precision
        self._scratch: paddle.Tensor | None = None

    def _weight(self, parameter: paddle.Tensor) -> paddle.Tensor:
        """The tensor that is updated, and under whose name the state is kept."""
        has_master = self._multi_precision and self._is_dtype_fp16_or_bf16(parameter.dtype)
        return self._create_master_weight(parameter) if has_master else parameter

    def _create_accumulators(self, block: ProgramBlock, parameters: list[paddle.Tensor]) -> None:
        for parameter in parameters:
            if parameter.name in self._already_create_accumulator:
                continue
            weight = self._weight(parameter)
            shape = parameter.shape
            dtype = paddle.float64 if weight.dtype == paddle.float64 else paddle.float32
            self._add_accumulator("step", weight, paddle.float32, shape=[1], device="cpu")
            if len(shape) < 2:
                self._add_accumulator("moment2", weight, dtype)
            else:
                self._add_accumulator("row_moment2", weight, dtype, shape=[*shape[:-1], 1])
                self._add_accumulator("column_moment2", weight, dtype, shape=[*shape[:-2], 1, shape[-1]])
            self._already_create_accumulator.add(parameter.name)

    def _scratch_like(self, grad: paddle.Tensor) -> paddle.Tensor:
        """One buffer serves a whole step: on a CPU, getting fresh memory costs far more than the arithmetic."""
        size = math.prod(grad.shape)
        if self._scratch is None or self._scratch.shape[0] < size or self._scratch.dtype != grad.dtype:
            self._scratch = paddle.empty([size], grad.dtype)
        return self._scratch._slice(0, size).reshape(grad.shape)

    def _finish_update(
        self, block: ProgramBlock, parameters_and_grads: list[tuple[paddle.Tensor, paddle.Tensor]]
    ) -> None:
        self._scratch = None

    def _vector_update(self, weight: paddle.Tensor, grad: paddle.Tensor, share: float, rate: float) -> paddle.Tensor:
        moment2 = _average_in(self._get_accumulator("moment2", weight), grad * grad, share)
        update = grad * moment2.rsqrt()
        return update * (_clipping((update * update).sum(), math.prod(grad.shape)) * rate)

    def _matrix_update(self, weight: paddle.Tensor, grad: paddle.Tensor, share: float, rate: float) -> paddle.Tensor:
        """Reductions are matrix-vector products, which Paddle runs many times faster than `mean` on a CPU."""
        height, width = grad.shape[-2:]
        squares = paddle.assign(grad, self._scratch_like(grad)).multiply_(grad)
        row_means = squares @ paddle.full([width, 1], 1 / width, grad.dtype)
        column_means = paddle.full([1, height], 1 / height, grad.dtype) @ squares
        rows = _average_in(self._get_accumulator("row_moment2", weight), row_means, share)
        columns = _average_in(self._get_accumulator("column_moment2", weight), column_means, share)
        row_factors = rows.rsqrt() * rows.mean(-2, keepdim=True).sqrt()
        # The sum of U squared, without U. The square of an untouched row's factor could overflow, so it is not formed.
        sum_of_squares = (squares.matmul(columns.reciprocal(), transpose_y=True) * row_factors * row_factors).sum()
        row_factors = row_factors * (_clipping(sum_of_squares, math.prod(grad.shape)) * rate)
        if grad.ndim > 2:
            return (row_factors @ columns.rsqrt()).multiply_(grad)
        return squares.addmm_(row_factors, columns.rsqrt(), beta=0.0).multiply_(grad)

    def _append_optimize_op(self, block: ProgramBlock, param_and_grad: tuple[paddle.Tensor, paddle.Tensor]) -> None:
        """Paddle's hook for one parameter's update."""
        parameter, grad = param_and_grad
        if grad.is_selected_rows():
            raise UserError(f"Adafactor needs a dense gradient for {parameter.name}. Build it with sparse=False.")
        weight = self._weight(parameter)
        value = weight.astype("float32") if self._is_dtype_fp16_or_bf16(weight.dtype) else weight
        if grad.dtype != value.dtype:
            grad = grad.astype(value.dtype)
        if value.ndim == 0:
            grad = grad.reshape([])  # Paddle's clipping gives a scalar's gradient one axis.
        rate = self.get_lr() * getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0)
        step = self._get_accumulator("step", weight).scale_(1.0, bias=1.0).item()
        share = step**_DECAY_RATE
        if grad.ndim < 2:
            update = self._vector_update(weight, grad, share, rate)
        else:
            update = self._matrix_update(weight, grad, share, rate)
        decays = self._apply_decay_param_fun is None or self._apply_decay_param_fun(parameter.name)
        if self._weight_decay and decays:
            value.scale_(1 - rate * self._weight_decay)
        value.subtract_(update)
        if value is not parameter:
            paddle.assign(value.astype(parameter.dtype), parameter)
