"""Activations, dropout and the loss."""

from typing import TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.kernels.native import address, call, checked_indices, checked_rate, empty
from paddle_trainers.kernels.operands import ACTIVATIONS, TokenLosses

Tensor: TypeAlias = paddle.Tensor
PyLayerContext: TypeAlias = paddle.autograd.PyLayerContext


def _activate(x: Tensor, kind: str, is_gated: bool) -> Tensor:
    shape = x.shape
    rows = shape[0]
    width = shape[1] // 2 if is_gated else shape[1]
    source = address(x, rows, 2 * width if is_gated else width)
    out = empty(rows, width)
    call("activate", rows, width, ACTIVATIONS.index(kind), is_gated, source, out.data_ptr())
    return out


class _Activation(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, x: Tensor, kind: str, is_gated: bool) -> Tensor:
        ctx.kind = kind
        ctx.is_gated = is_gated
        ctx.save_for_backward(x)
        return _activate(x, kind, is_gated)

    @staticmethod
    def backward(ctx: PyLayerContext, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensor()
        dy = dy.contiguous()
        rows, width = dy.shape
        input_width = 2 * width if ctx.is_gated else width
        dx = empty(rows, input_width)
        call(
            "activate_backward",
            rows,
            width,
            ACTIVATIONS.index(ctx.kind),
            ctx.is_gated,
            address(x, rows, input_width),
            address(dy, rows, width),
            dx.data_ptr(),
        )
        return dx


def activate(x: Tensor, kind: str) -> Tensor:
    run = _Activation.apply if paddle.is_grad_enabled() else _activate
    return run(x.contiguous(), kind, False)


def gated(gate_up: Tensor, kind: str) -> Tensor:
    run = _Activation.apply if paddle.is_grad_enabled() else _activate
    return run(gate_up.contiguous(), kind, True)


def swiglu(gate_up: Tensor) -> Tensor:
    return gated(gate_up, "silu")


def scaled_sum(x: Tensor, factor: float, addend: Tensor | None = None) -> Tensor:
    """No faster than Paddle's own operations, but a recording can replay it."""
    if paddle.is_grad_enabled():
        return reference.scaled_sum(x, factor, addend)
    x = x.contiguous()
    if addend is not None:
        addend = addend.contiguous()
    rows, width = x.shape
    out = empty(rows, width)
    addend_address = None if addend is None else address(addend, rows, width)
    call("scaled_sum", rows, width, address(x, rows, width), factor, addend_address, out.data_ptr())
    return out


def apply_dropout_mask(x: Tensor, rate: float, seed: int, add_to: Tensor | None = None) -> Tensor:
    """dropout(x) outside autograd, as a new tensor or added to `add_to`."""
    rows, width = x.shape
    out = empty(rows, width) if add_to is None else add_to
    source = address(x, rows, width)
    target = address(out, rows, width)
    call("dropout", rows, width, source, checked_rate(rate), seed, target, add_to is not None)
    return out


class _Dropout(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, x: Tensor, rate: float, seed: int) -> Tensor:
        ctx.rate = rate
        ctx.seed = seed
        return apply_dropout_mask(x, rate, seed)

    @staticmethod
    def backward(ctx: PyLayerContext, dy: Tensor) -> Tensor:
        return apply_dropout_mask(dy.contiguous(), ctx.rate, ctx.seed)


def dropout(x: Tensor, rate: float, seed: int) -> Tensor:
    return _Dropout.apply(x.contiguous(), rate, seed) if rate else x


def cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float, scale: float | None, cap: float | None = None
) -> TokenLosses:
    logits = logits.detach().contiguous()
    rows, classes = logits.shape
    source = address(logits, rows, classes)
    targets = checked_indices(labels.numpy(), rows, classes)
    objective = empty(rows)
    nll = empty(rows)
    best = empty(rows, dtype=paddle.int64)
    with_gradient = scale is not None  # which the kernel writes over the logits
    call(
        "cross_entropy",
        rows,
        classes,
        source,
        targets.ctypes.data,
        smoothing,
        scale or 0,
        cap or 0,
        with_gradient,
        objective.data_ptr(),
        nll.data_ptr(),
        best.data_ptr(),
    )
    return TokenLosses(objective, nll, best, logits if with_gradient else None)
