"""Attention and the rotary embedding on a CPU."""

import ctypes
from typing import Any, TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.native import address, call, checked_indices, checked_rate, empty
from paddle_trainers.kernels.operands import Attending, Cursor, Heads, Spans

Tensor: TypeAlias = paddle.Tensor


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


class _Rotary(paddle.autograd.PyLayer):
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


class _Layout(ctypes.Structure):
    """The same fields as Layout in attention.cc."""

    _fields_ = [
        ("sequences", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("query_offsets", "key_offsets")),
        *(
            (name, ctypes.c_int64)
            for name in ("heads", "groups", "size", "ldq", "ldkv", "causal", "seed", "longest", "reach")
        ),
        *((name, ctypes.c_double) for name in ("scale", "dropout")),
        *((name, ctypes.c_void_p) for name in ("q", "kv", "bias")),
    ]


def _bias_table(bias: Tensor | None, heads: Heads) -> tuple[int | None, int]:
    """Its address and its reach."""
    if bias is None:
        return None, 0
    reach = bias.shape[-1] // 2
    return address(bias, heads.queries, 2 * reach + 1), reach


def _halves(q: Tensor, kv: Tensor | None, queries: Spans, keys: Spans, heads: Heads) -> tuple[int, int]:
    """The addresses of the queries and of the keys. Without `kv`, `q` holds both side by side."""
    if kv is None:
        return (start := address(q, queries.tokens, heads.width)), start + 4 * heads.query_width
    return address(q, queries.tokens, heads.query_width), address(kv, keys.tokens, heads.cache_width)


class _Attention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        kv: Tensor | None,
        bias: Tensor | None,
        queries: Spans,
        keys: Spans,
        heads: Heads,
        how: Attending,
    ) -> Tensor:
        _check_heads(heads)
        pairs, (table, reach) = how.pairs(queries, keys), _bias_table(bias, heads)
        offsets, strides = (
            (queries.offsets.ctypes.data, keys.offsets.ctypes.data),
            (q.shape[1], (q if kv is None else kv).shape[1]),
        )
        masks = how.causal, how.seed, int(keys.lengths.max()), reach, how.scale, checked_rate(how.dropout)
        ctx.layout = _Layout(
            len(keys.lengths), *offsets, *heads, *strides, *masks, *_halves(q, kv, queries, keys, heads), table
        )
        out, log_total = empty(queries.tokens, heads.query_width), empty(queries.tokens, heads.queries)
        ctx.shapes, ctx.joined, ctx.product_flops = (queries, keys, heads), kv is None, 2 * pairs * heads.query_width
        call("attention", ctypes.byref(ctx.layout), out.data_ptr(), log_total.data_ptr(), flops=2 * ctx.product_flops)
        inputs = [tensor for tensor in (q, kv, bias) if tensor is not None]
        ctx.needs = [not tensor.stop_gradient for tensor in inputs]
        ctx.save_for_backward(out, log_total, *inputs)  # which also keeps the layout's addresses valid
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (out, log_total, q, *others), dy, (_, keys, heads) = ctx.saved_tensor(), dy.contiguous(), ctx.shapes
        dq, dkv = empty(*q.shape), None if ctx.joined else empty(*others[0].shape)
        d_bias = paddle.zeros([len(keys.lengths), *others[-1].shape], "float32") if ctx.layout.bias else None
        shares = empty(keys.tokens, 2 * heads.query_width)
        inputs = (
            ctypes.byref(ctx.layout),
            out.data_ptr(),
            log_total.data_ptr(),
            address(dy, *out.shape),
            shares.data_ptr(),
        )
        outputs = *_halves(dq, dkv, *ctx.shapes), None if d_bias is None else d_bias.data_ptr()
        call("attention_backward", *inputs, *outputs, flops=5 * ctx.product_flops)
        gradients = [x for x in (dq, dkv, None if d_bias is None else d_bias.sum(axis=0)) if x is not None]
        return tuple(gradient if needed else None for gradient, needed in zip(gradients, ctx.needs, strict=True))


def attention(qkv: Tensor, spans: Spans, heads: Heads) -> Tensor:
    return _Attention.apply(qkv.contiguous(), None, None, spans, spans, heads, Attending(heads.size**-0.5, causal=True))


def general_attention(
    q: Tensor, kv: Tensor, queries: Spans, keys: Spans, heads: Heads, how: Attending, bias: Tensor | None = None
) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return _Attention.apply(q.contiguous(), kv.contiguous(), bias, queries, keys, heads, how)


def cached_attention(
    qkv: Tensor, cache: Tensor, cursor: Cursor, heads: Heads, scale: float | None = None, bias: Tensor | None = None
) -> Tensor:
    _check_heads(heads)
    rows, entries = qkv.shape[0], cache.shape[0]
    slots = checked_indices(cursor.slots, rows, entries // cursor.capacity)
    positions = checked_indices(cursor.positions, rows, cursor.capacity)
    qkv, bias, out = qkv.contiguous(), None if bias is None else bias.contiguous(), empty(rows, heads.query_width)
    where = slots.ctypes.data, positions.ctypes.data, cursor.capacity
    scores = heads.size**-0.5 if scale is None else scale, *_bias_table(bias, heads)
    data = address(qkv, rows, heads.width), address(cache, entries, heads.cache_width), out.data_ptr()
    flops = 4 * (int(positions.sum()) + rows) * heads.query_width
    call("cached_attention", rows, *where, *heads, *scores, *data, flops=flops)
    return out
