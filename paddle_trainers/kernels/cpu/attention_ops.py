"""Attention and the rotary embedding."""

import ctypes
from typing import TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.native import (
    DOUBLE,
    FLOAT_BYTES,
    INTEGER,
    POINTER,
    address,
    call,
    checked_indices,
    checked_rate,
    empty,
)
from paddle_trainers.kernels.operands import AttentionHeads, AttentionOptions, CacheCursor, Spans

Tensor: TypeAlias = paddle.Tensor
PyLayerContext: TypeAlias = paddle.autograd.PyLayerContext


def _check_heads(heads: AttentionHeads) -> None:
    if min(heads) < 1 or heads.num_heads % heads.num_kv_heads:
        raise ValueError(f"The query heads must be a multiple of the key heads, but there are {heads}.")


def _rotate(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: AttentionHeads, interleaved: bool, direction: float = 1.0
) -> Tensor:
    _check_heads(heads)
    half = cos.shape[-1]
    if 2 * half > heads.head_dim:
        raise ValueError(f"A head of size {heads.head_dim} does not have {half} pairs to rotate.")
    qkv = qkv.contiguous()
    rows = qkv.shape[0]
    width = heads.qkv_width
    out = empty(rows, width)
    call(
        "rotary",
        rows,
        width,
        heads.num_heads + heads.num_kv_heads,
        heads.head_dim,
        half,
        interleaved,
        address(qkv, rows, width),
        address(cos, rows, half),
        address(sin, rows, half),
        direction,
        out.data_ptr(),
    )
    return out


class _Rotary(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext, qkv: Tensor, cos: Tensor, sin: Tensor, heads: AttentionHeads, interleaved: bool
    ) -> Tensor:
        ctx.rotation = (cos, sin, heads, interleaved)
        return _rotate(qkv, cos, sin, heads, interleaved)

    @staticmethod
    def backward(ctx: PyLayerContext, dy: Tensor) -> tuple[Tensor, None, None]:
        cos, sin, heads, interleaved = ctx.rotation
        return _rotate(dy, cos, sin, heads, interleaved, direction=-1.0), None, None


def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, heads: AttentionHeads, interleaved: bool = False) -> Tensor:
    run = _Rotary.apply if paddle.is_grad_enabled() else _rotate
    return run(qkv, cos, sin, heads, interleaved)


class _Layout(ctypes.Structure):
    """The same fields as Layout in attention.cc."""

    _fields_ = [
        ("sequences", INTEGER),
        ("query_offsets", POINTER),
        ("key_offsets", POINTER),
        ("heads", INTEGER),
        ("groups", INTEGER),  # key/value heads
        ("size", INTEGER),  # of a head
        ("ldq", INTEGER),  # floats from one token's queries to the next one's
        ("ldkv", INTEGER),
        ("causal", INTEGER),
        ("seed", INTEGER),
        ("longest", INTEGER),  # the most keys in a row
        ("reach", INTEGER),  # of the bias
        ("window", INTEGER),
        ("scale", DOUBLE),
        ("dropout", DOUBLE),
        ("cap", DOUBLE),
        ("q", POINTER),
        ("kv", POINTER),
        ("bias", POINTER),
    ]


def _bias_address_and_reach(bias: Tensor | None, heads: AttentionHeads) -> tuple[int | None, int]:
    if bias is None:
        return None, 0
    reach = bias.shape[-1] // 2
    return address(bias, heads.num_heads, 2 * reach + 1), reach


def _q_and_kv_addresses(
    q: Tensor, kv: Tensor | None, queries: Spans, keys: Spans, heads: AttentionHeads
) -> tuple[int, int]:
    """Without `kv`, `q` holds both side by side."""
    if kv is None:
        start = address(q, queries.tokens, heads.qkv_width)
        return start, start + FLOAT_BYTES * heads.query_width
    return address(q, queries.tokens, heads.query_width), address(kv, keys.tokens, heads.kv_width)


class _Attention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext,
        q: Tensor,
        kv: Tensor | None,
        bias: Tensor | None,
        queries: Spans,
        keys: Spans,
        heads: AttentionHeads,
        options: AttentionOptions,
    ) -> Tensor:
        _check_heads(heads)
        product_flops = 2 * options.pairs(queries, keys) * heads.query_width
        q_address, kv_address = _q_and_kv_addresses(q, kv, queries, keys, heads)
        bias_address, reach = _bias_address_and_reach(bias, heads)
        layout = _Layout(
            sequences=len(keys.lengths),
            query_offsets=queries.offsets.ctypes.data,
            key_offsets=keys.offsets.ctypes.data,
            heads=heads.num_heads,
            groups=heads.num_kv_heads,
            size=heads.head_dim,
            ldq=heads.qkv_width if kv is None else heads.query_width,
            ldkv=heads.qkv_width if kv is None else heads.kv_width,
            causal=options.causal,
            seed=options.seed,
            longest=int(keys.lengths.max()),
            reach=reach,
            window=options.window or 0,
            scale=options.scale,
            dropout=checked_rate(options.dropout),
            cap=options.cap or 0,
            q=q_address,
            kv=kv_address,
            bias=bias_address,
        )
        out = empty(queries.tokens, heads.query_width)
        log_sum_exp = empty(queries.tokens, heads.num_heads)
        call("attention", ctypes.addressof(layout), out.data_ptr(), log_sum_exp.data_ptr(), flops=2 * product_flops)

        # Keeping the spans and the inputs also keeps the layout's addresses valid.
        ctx.layout = layout
        ctx.queries = queries
        ctx.keys = keys
        ctx.heads = heads
        ctx.has_kv = kv is not None
        ctx.product_flops = product_flops
        inputs = [tensor for tensor in (q, kv, bias) if tensor is not None]
        ctx.needs_gradient = [not tensor.stop_gradient for tensor in inputs]
        ctx.save_for_backward(out, log_sum_exp, *inputs)
        return out

    @staticmethod
    def backward(ctx: PyLayerContext, dy: Tensor) -> tuple[Tensor | None, ...]:
        out, log_sum_exp, *_ = ctx.saved_tensor()
        layout = ctx.layout
        heads = ctx.heads
        dy = dy.contiguous()
        dq = empty(ctx.queries.tokens, layout.ldq)
        dkv = empty(ctx.keys.tokens, layout.ldkv) if ctx.has_kv else None
        d_bias_by_row = None
        if layout.bias:
            d_bias_by_row = paddle.zeros([layout.sequences, heads.num_heads, 2 * layout.reach + 1], "float32")
        workspace = empty(ctx.keys.tokens, 2 * heads.query_width)  # each query head's part of dK and dV
        dq_address, dkv_address = _q_and_kv_addresses(dq, dkv, ctx.queries, ctx.keys, heads)
        call(
            "attention_backward",
            ctypes.addressof(layout),
            out.data_ptr(),
            log_sum_exp.data_ptr(),
            address(dy, ctx.queries.tokens, heads.query_width),
            workspace.data_ptr(),
            dq_address,
            dkv_address,
            None if d_bias_by_row is None else d_bias_by_row.data_ptr(),
            flops=5 * ctx.product_flops,
        )
        gradients = [dq]
        if dkv is not None:
            gradients.append(dkv)
        if d_bias_by_row is not None:
            gradients.append(d_bias_by_row.sum(axis=0))
        pairs = zip(gradients, ctx.needs_gradient, strict=True)
        return tuple(gradient if needed else None for gradient, needed in pairs)


def attention(qkv: Tensor, spans: Spans, heads: AttentionHeads, options: AttentionOptions) -> Tensor:
    return _Attention.apply(qkv.contiguous(), None, None, spans, spans, heads, options)


def general_attention(
    q: Tensor,
    kv: Tensor,
    queries: Spans,
    keys: Spans,
    heads: AttentionHeads,
    options: AttentionOptions,
    bias: Tensor | None = None,
) -> Tensor:
    if bias is not None:
        bias = bias.contiguous()
    return _Attention.apply(q.contiguous(), kv.contiguous(), bias, queries, keys, heads, options)


def cached_attention(
    qkv: Tensor,
    cache: Tensor,
    cursor: CacheCursor,
    heads: AttentionHeads,
    options: AttentionOptions,
    bias: Tensor | None = None,
) -> Tensor:
    _check_heads(heads)
    rows = qkv.shape[0]
    entries = cache.shape[0]
    slots = checked_indices(cursor.slots, rows, entries // cursor.capacity)
    positions = checked_indices(cursor.positions, rows, cursor.capacity)
    qkv = qkv.contiguous()
    if bias is not None:
        bias = bias.contiguous()
    bias_address, reach = _bias_address_and_reach(bias, heads)
    out = empty(rows, heads.query_width)
    window = options.window or cursor.capacity
    pairs = int(np.minimum(positions + 1, window).sum())
    call(
        "cached_attention",
        rows,
        slots.ctypes.data,
        positions.ctypes.data,
        cursor.capacity,
        heads.num_heads,
        heads.num_kv_heads,
        heads.head_dim,
        options.scale,
        window,
        options.cap or 0,
        bias_address,
        reach,
        address(qkv, rows, heads.qkv_width),
        address(cache, entries, heads.kv_width),
        out.data_ptr(),
        flops=4 * pairs * heads.query_width,
    )
    return out
