"""The fused operations for a CPU, in float32. twins.py says what each computes."""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.cpu_attention import attention, cached_attention, general_attention, rotary
from paddle_trainers.kernels.cpu_linear import drop, embedding, gradient_buffer, linear
from paddle_trainers.kernels.native import address, array, call, checked_indices, empty
from paddle_trainers.kernels.operands import ACTIVATIONS, AdamState, AdamStep, TokenLosses

__all__ = ["attention", "cached_attention", "embedding", "general_attention", "linear", "rotary"]

Tensor: TypeAlias = paddle.Tensor


def _normalize(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    total, normed = x if update is None else empty(rows, width), empty(rows, width)
    inputs = address(x, rows, width), None if update is None else address(update, rows, width)
    parameters = address(weight, width), None if bias is None else address(bias, width)
    call("add_norm", rows, width, *inputs, *parameters, epsilon, total.data_ptr(), normed.data_ptr())
    return total, normed


class _AddNorm(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float) -> Any:
        total, normed = _normalize(x, update, weight, bias, epsilon)
        ctx.parameters, ctx.epsilon = (weight, bias), epsilon
        ctx.needs = [not tensor.stop_gradient for tensor in (x, update) if tensor is not None]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(total)
        return normed if update is None else (normed, total)

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor | None, d_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        # Autograd may add into a gradient in place, so two inputs must not share one.
        dx, (weight, bias), both = d_total, ctx.parameters, sum(ctx.needs) == 2
        if d_normed is None:
            gradients = [dx, dx.clone() if both and dx is not None else dx]
        else:
            (total,) = ctx.saved_tensor()
            shape, dx = total.shape, empty(*total.shape)
            incoming = [None if d is None else d.contiguous() for d in (d_normed, d_total)]
            pointers = [None if d is None else address(d, *shape) for d in incoming]
            sums = [
                None if p is None or p.stop_gradient else address(gradient_buffer(p), shape[1]) for p in (weight, bias)
            ]
            saved = address(total, *shape), address(weight, shape[1]), bias is not None, ctx.epsilon
            copy = empty(*shape) if both else dx
            gradients, outputs = [dx, copy], (dx.data_ptr(), copy.data_ptr() if both else None)
            call("add_norm_backward", *shape, *saved, *pointers, *outputs, *sums)
        inputs = [gradients[index] if needed else None for index, needed in enumerate(ctx.needs)]
        return (*inputs, None) if bias is None else (*inputs, None, None)


def add_layer_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    x, update = x.contiguous(), None if update is None else update.contiguous()
    if not paddle.is_grad_enabled():
        return _normalize(x, update, weight, bias, epsilon)
    result = _AddNorm.apply(x, update, weight, bias, epsilon)
    return (x, result) if update is None else (result[1], result[0])


def add_rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return add_layer_norm(x, update, weight, None, epsilon)


def _activate(x: Tensor, kind: str, parts: int) -> Tensor:
    """With 2 `parts`, the first gates the second."""
    rows, width = x.shape[0], x.shape[1] // parts
    source, out = address(x, rows, parts * width), empty(rows, width)
    call("activate", rows, width, ACTIVATIONS.index(kind), parts == 2, source, out.data_ptr())
    return out


class _Activation(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, parts: int) -> Tensor:
        ctx.kind, ctx.parts = kind, parts
        ctx.save_for_backward(x)
        return _activate(x, kind, parts)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (x,), dy, (rows, width) = ctx.saved_tensor(), dy.contiguous(), dy.shape
        inputs, dx = (address(x, rows, ctx.parts * width), address(dy, rows, width)), empty(*x.shape)
        call("activate_backward", rows, width, ACTIVATIONS.index(ctx.kind), ctx.parts == 2, *inputs, dx.data_ptr())
        return dx


def activate(x: Tensor, kind: str) -> Tensor:
    return (_Activation.apply if paddle.is_grad_enabled() else _activate)(x.contiguous(), kind, 1)


def gated(gate_up: Tensor, kind: str) -> Tensor:
    return (_Activation.apply if paddle.is_grad_enabled() else _activate)(gate_up.contiguous(), kind, 2)


def swiglu(gate_up: Tensor) -> Tensor:
    return gated(gate_up, "silu")


class _Dropout(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, seed: int) -> Tensor:
        ctx.mask = rate, seed
        return drop(x, rate, seed)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return drop(dy.contiguous(), *ctx.mask)


def dropout(x: Tensor, rate: float, seed: int) -> Tensor:
    return _Dropout.apply(x.contiguous(), rate, seed) if rate else x


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float, scale: float | None) -> TokenLosses:
    logits, (rows, classes) = logits.detach().contiguous(), logits.shape
    source, targets = address(logits, rows, classes), checked_indices(labels.numpy(), rows, classes)
    objective, nll, best = empty(rows), empty(rows), empty(rows, dtype=paddle.int64)
    outputs = objective.data_ptr(), nll.data_ptr(), best.data_ptr()
    call(
        "cross_entropy", rows, classes, source, targets.ctypes.data, smoothing, scale or 0, scale is not None, *outputs
    )
    return TokenLosses(objective, nll, best, None if scale is None else logits)


def sum_of_squares(tensors: Sequence[Tensor]) -> float:
    result = ctypes.c_double()
    sizes, pointers = [tensor.size for tensor in tensors], [address(tensor, *tensor.shape) for tensor in tensors]
    call("sum_of_squares", len(tensors), array(sizes, "i"), array(pointers, "p"), ctypes.byref(result))
    return result.value


def adamw(states: Sequence[AdamState], step: AdamStep) -> None:
    if not len(states) == len(step.rates) == len(step.decays):
        raise ValueError("Each parameter needs one rate and one decay.")
    pointers = []
    for state in states:
        pointers += [address(tensor, *state.parameter.shape) for tensor in state[:4]]
        pointers += [address(power, 1) for power in state[4:]]
    tensors = array([state.parameter.size for state in states], "i"), array(pointers, "p")
    call("adamw", len(states), *tensors, array(step.rates, "d"), array(step.decays, "d"), *step[2:])
