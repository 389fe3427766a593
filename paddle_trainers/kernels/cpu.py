"""The fused operations for a CPU, in float32. twins.py says what each computes."""

import ctypes
from collections.abc import Sequence
from typing import Any

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.cpu_linear import embedding, gradient_buffer, linear
from paddle_trainers.kernels.native import address, array, call, checked_indices, empty
from paddle_trainers.kernels.operands import AdamState, AdamStep, Cursor, Heads, Spans, TokenLosses

__all__ = ["embedding", "linear"]

Tensor = paddle.Tensor
PyLayer = paddle.autograd.PyLayer


def _normalize(x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    total, normed = x if update is None else empty(rows, width), empty(rows, width)
    inputs = address(x, rows, width), None if update is None else address(update, rows, width), address(weight, width)
    call("add_rms_norm", rows, width, *inputs, epsilon, total.data_ptr(), normed.data_ptr())
    return total, normed


class _AddRmsNorm(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Any:
        total, normed = _normalize(x, update, weight, epsilon)
        ctx.weight, ctx.epsilon = weight, epsilon
        ctx.needs = [not tensor.stop_gradient for tensor in (x, update) if tensor is not None]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(total)
        return normed if update is None else (normed, total)

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor | None, d_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        dx = d_total
        if d_normed is not None:
            (total,), weight = ctx.saved_tensor(), ctx.weight
            shape, dx = total.shape, empty(*total.shape)
            incoming = [None if d is None else d.contiguous() for d in (d_normed, d_total)]
            pointers = [None if d is None else address(d, *shape) for d in incoming]
            d_weight = None if weight.stop_gradient else address(gradient_buffer(weight), shape[1])
            saved = address(total, *shape), address(weight, shape[1]), ctx.epsilon
            call("add_rms_norm_backward", *shape, *saved, *pointers, dx.data_ptr(), d_weight)
        # Autograd may add into a gradient in place, so two inputs must not share one.
        gradients = [dx, dx.clone() if dx is not None and sum(ctx.needs) == 2 else dx]
        return (*(gradients[index] if needed else None for index, needed in enumerate(ctx.needs)), None)


def add_rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    x, update = x.contiguous(), None if update is None else update.contiguous()
    if not paddle.is_grad_enabled():
        return _normalize(x, update, weight, epsilon)
    result = _AddRmsNorm.apply(x, update, weight, epsilon)
    return (x, result) if update is None else (result[1], result[0])


def _gate(gate_up: Tensor) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    source, out = address(gate_up, rows, 2 * width), empty(rows, width)
    call("swiglu", rows, width, source, out.data_ptr())
    return out


class _SwiGlu(PyLayer):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _gate(gate_up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (gate_up,), dy, (rows, width) = ctx.saved_tensor(), dy.contiguous(), dy.shape
        dx = empty(rows, 2 * width)
        call("swiglu_backward", rows, width, address(gate_up, rows, 2 * width), address(dy, rows, width), dx.data_ptr())
        return dx


def swiglu(gate_up: Tensor) -> Tensor:
    return (_SwiGlu.apply if paddle.is_grad_enabled() else _gate)(gate_up.contiguous())


def _check_heads(heads: Heads) -> None:
    if min(heads) < 1 or heads.queries % heads.groups:
        raise ValueError(f"The query heads must be a multiple of the key heads, but there are {heads}.")


def _turn(qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads, direction: float = 1.0) -> Tensor:
    _check_heads(heads)
    if heads.size % 2:
        raise ValueError(f"A rotary embedding needs heads of even size, not {heads.size}.")
    qkv, rows, width, half = qkv.contiguous(), qkv.shape[0], heads.width, heads.size // 2
    inputs, out = (address(qkv, rows, width), address(cos, rows, half), address(sin, rows, half)), empty(rows, width)
    call("rotary", rows, width, heads.queries + heads.groups, half, *inputs, direction, out.data_ptr())
    return out


class _Rotary(PyLayer):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
        ctx.angles = cos, sin, heads
        return _turn(qkv, cos, sin, heads)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        cos, sin, heads = ctx.angles
        return _turn(dy, cos, sin, heads, -1.0), None, None


def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
    return (_Rotary.apply if paddle.is_grad_enabled() else _turn)(qkv, cos, sin, heads)


class _Attention(PyLayer):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, spans: Spans, heads: Heads) -> Tensor:
        _check_heads(heads)
        source = address(qkv, spans.tokens, heads.width)
        out, log_total = empty(spans.tokens, heads.query_width), empty(spans.tokens, heads.queries)
        ctx.spans, ctx.layout = spans, (len(spans.lengths), spans.offsets.ctypes.data, *heads)
        ctx.product_flops = 2 * spans.pairs * heads.query_width
        call("attention", *ctx.layout, source, out.data_ptr(), log_total.data_ptr(), flops=2 * ctx.product_flops)
        ctx.save_for_backward(qkv, out, log_total)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (qkv, out, log_total), dy = ctx.saved_tensor(), dy.contiguous()
        shares, dx = empty(2, *out.shape), empty(*qkv.shape)
        inputs = qkv.data_ptr(), out.data_ptr(), log_total.data_ptr(), address(dy, *out.shape)
        call("attention_backward", *ctx.layout, *inputs, shares.data_ptr(), dx.data_ptr(), flops=5 * ctx.product_flops)
        return dx


def attention(qkv: Tensor, spans: Spans, heads: Heads) -> Tensor:
    return _Attention.apply(qkv.contiguous(), spans, heads)


def cached_attention(qkv: Tensor, cache: Tensor, cursor: Cursor, heads: Heads) -> Tensor:
    _check_heads(heads)
    rows, entries = qkv.shape[0], cache.shape[0]
    slots = checked_indices(cursor.slots, rows, entries // cursor.capacity)
    positions = checked_indices(cursor.positions, rows, cursor.capacity)
    out = empty(rows, heads.query_width)
    data = address(qkv, rows, heads.width), address(cache, entries, heads.cache_width), out.data_ptr()
    flops = 4 * (int(positions.sum()) + rows) * heads.query_width
    call(
        "cached_attention", rows, slots.ctypes.data, positions.ctypes.data, cursor.capacity, *heads, *data, flops=flops
    )
    return out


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
