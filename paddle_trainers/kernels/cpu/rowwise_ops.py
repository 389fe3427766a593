"""Activations, dropout and the loss."""

from typing import TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.kernels.native import address, call, checked_indices, checked_rate, empty
from paddle_trainers.kernels.operands import ACTIVATIONS, TokenLosses

Tensor: TypeAlias = paddle.Tensor
PyLayerContext: TypeAlias = paddle.autograd.PyLayerContext


def _activate(x: Tensor, kind: str, is_gated: bool, half_x: Tensor | None = None) -> Tensor:
    shape = x.shape
    rows = shape[0]
    width = shape[1] // 2 if is_gated else shape[1]
    source = address(x, rows, 2 * width if is_gated else width)
    out = empty(rows, width)
    copy = None if half_x is None else half_x.data_ptr()
    call("activate", rows, width, ACTIVATIONS.index(kind), is_gated, source, out.data_ptr(), copy)
    return out


class _Activation(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, x: Tensor, kind: str, is_gated: bool, bf16: bool) -> Tensor:
        ctx.kind = kind
        ctx.is_gated = is_gated
        ctx.bf16 = bf16
        half_x = empty(*x.shape, dtype=paddle.bfloat16) if bf16 else None
        ctx.save_for_backward(half_x if bf16 else x)
        return _activate(x, kind, is_gated, half_x)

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
            address(x, rows, input_width, dtype=x.dtype),
            ctx.bf16,
            address(dy, rows, width),
            dx.data_ptr(),
        )
        return dx


def activate(x: Tensor, kind: str, bf16: bool = False, is_gated: bool = False) -> Tensor:
    """With `bf16`, the backward pass keeps x in bfloat16."""
    if not paddle.is_grad_enabled():
        return _activate(x.contiguous(), kind, is_gated)
    return _Activation.apply(x.contiguous(), kind, is_gated, bf16)


def gated(gate_up: Tensor, kind: str, bf16: bool = False) -> Tensor:
    return activate(gate_up, kind, bf16, is_gated=True)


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


def _masked(x: Tensor, rate: float, seed: int) -> Tensor:
    rows, width = x.shape
    out = empty(rows, width)
    call("dropout", rows, width, address(x, rows, width), checked_rate(rate), seed, out.data_ptr())
    return out


class _Dropout(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, x: Tensor, rate: float, seed: int) -> Tensor:
        ctx.rate = rate
        ctx.seed = seed
        return _masked(x, rate, seed)

    @staticmethod
    def backward(ctx: PyLayerContext, dy: Tensor) -> Tensor:
        return _masked(dy.contiguous(), ctx.rate, ctx.seed)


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
