"""Adafactor (Shazeer and Stern, 2018), as `transformers` runs it with no relative step and no parameter scaling."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.adafactor import AdafactorStep
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.optim.clipping import clip_factor

ProgramBlock: TypeAlias = paddle.base.framework.Block  # Paddle's hooks take one, and ours ignore it

_DECAY_RATE = -0.8


def _clips_as_read(parameter: paddle.Tensor) -> bool:
    is_plain = parameter.dtype == paddle.float32 and not parameter.grad.is_selected_rows()
    return is_plain and parameter.place.is_cpu_place() and parameter.need_clip


class Adafactor(paddle.optimizer.Optimizer):
    """Keeps n + m numbers for an n x m weight, where AdamW keeps 2nm.

    At a parameter's step t, the squared gradient enters running averages with the share t ** -0.8. kernels/adafactor.py
    has the rest. A transposed weight gets the transposed update.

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

    @paddle.no_grad()
    def step(self) -> None:
        """Where it can, lets the update clip the gradients as it reads them. Paddle's clipping makes copies."""
        trained = [parameter for parameter in self._parameter_list if not parameter.stop_gradient]
        parameters = [parameter for parameter in trained if parameter.grad is not None]
        if isinstance(self._grad_clip, paddle.nn.ClipGradByGlobalNorm) and all(map(_clips_as_read, parameters)):
            clip = clip_factor(self._grad_clip, parameters)
            self._create_accumulators(None, parameters)
            for parameter in parameters:
                self._update(parameter, parameter.grad, clip)
        else:
            super().step()

    def _append_optimize_op(self, block: ProgramBlock, param_and_grad: tuple[paddle.Tensor, paddle.Tensor]) -> None:
        """Paddle's hook for one parameter's update, after it has clipped the gradient."""
        self._update(*param_and_grad, clip=1.0)

    def _update(self, parameter: paddle.Tensor, grad: paddle.Tensor, clip: float) -> None:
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
        decays = self._apply_decay_param_fun is None or self._apply_decay_param_fun(parameter.name)
        names = ["moment2"] if grad.ndim < 2 else ["row_moment2", "column_moment2"]
        moments = [self._get_accumulator(name, weight) for name in names]
        settings = AdafactorStep(step**_DECAY_RATE, rate, self._weight_decay if decays else 0.0, clip)
        kernels_for().adafactor(value, grad, moments, settings)
        if value is not parameter:
            paddle.assign(value.astype(parameter.dtype), parameter)
