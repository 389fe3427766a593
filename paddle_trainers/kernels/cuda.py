"""Paddle's own fused GPU operations as our ops. An op with no function here runs its reference."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from paddle_trainers import sums
from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.kernels.native import element_count
from paddle_trainers.kernels.operands import AttentionHeads, AttentionOptions, Spans, TokenLosses

# isort: split
from paddle.nn.functional.flash_attention import flash_attn_unpadded, flashmask_attention

Tensor: TypeAlias = paddle.Tensor
fused = paddle.incubate.nn.functional

_JOINED_ELEMENTS = 2**24  # small tensors are joined up to this size, so that one kernel serves them all


def add_rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    total = x if update is None else x + update
    # The kernel has no float16. In any half precision, adding an offset would lose most of the weight's digits.
    dtype = paddle.float32 if offset or weight.dtype == paddle.float16 else weight.dtype
    with paddle.amp.auto_cast(False):
        scale = weight.astype(dtype) + offset if offset else weight.astype(dtype)
        normed, _ = fused.fused_rms_norm_ext(total.astype(dtype), scale, epsilon)
    return total, normed.astype(weight.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    return getattr(paddle.nn.functional, "swiglu", fused.swiglu)(gate_up)


@lru_cache(maxsize=4)
def _for_whole_head(table: Tensor, dtype: paddle.dtype) -> Tensor:
    """Cosines or sines as the kernel takes them. Made once for all the layers."""
    return table.tile([1, 2]).astype(dtype).reshape([1, table.shape[0], 1, -1])


def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, heads: AttentionHeads, interleaved: bool = False) -> Tensor:
    if interleaved or 2 * cos.shape[1] < heads.head_dim:
        return reference.rotary(qkv, cos, sin, heads, interleaved)
    by_head = qkv.reshape([1, qkv.shape[0], -1, heads.head_dim])
    qk, v = by_head.split([heads.num_heads + heads.num_kv_heads, heads.num_kv_heads], axis=2)
    # Paddle calls the pairing of neighbours "neox"; Llama pairs the two halves.
    qk, _, _ = fused.fused_rotary_position_embedding(
        qk, cos=_for_whole_head(cos, qkv.dtype), sin=_for_whole_head(sin, qkv.dtype), use_neox_rotary_style=False
    )
    return paddle.concat([qk, v], axis=2).reshape(qkv.shape)


def _suits_flash(x: Tensor, heads: AttentionHeads, options: AttentionOptions) -> bool:
    has_kernel = x.dtype != paddle.float32 and heads.head_dim % 8 == 0 and heads.head_dim <= 256
    return has_kernel and options.cap is None


def _slides(options: AttentionOptions, keys: Spans) -> bool:
    return options.window is not None and options.window < keys.lengths.max()


def _flash(q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans, options: AttentionOptions) -> Tensor:
    out, _ = flash_attn_unpadded(
        q,
        k,
        v,
        queries.device_offsets,
        keys.device_offsets,
        int(queries.lengths.max()),
        int(keys.lengths.max()),
        options.scale,
        options.dropout,
        causal=options.causal,
    )
    return out.reshape([queries.tokens, -1])


@lru_cache(maxsize=2)
def _first_blind_queries(spans: Spans, window: int) -> Tensor:
    """For each key, the first token that no longer sees it: where its row or its window ends."""
    row_ends = np.repeat(spans.offsets[1:], spans.lengths)
    ends = np.minimum(row_ends, np.arange(spans.tokens) + window)
    return paddle.to_tensor(ends.reshape(1, 1, -1, 1), dtype="int32")


def attention(qkv: Tensor, spans: Spans, heads: AttentionHeads, options: AttentionOptions) -> Tensor:
    if not _suits_flash(qkv, heads, options):
        return reference.attention(qkv, spans, heads, options)
    q, k, v = heads.split(qkv)
    if not _slides(options, spans):
        return _flash(q, k, v, spans, spans, options)
    factor = options.scale * heads.head_dim**0.5  # this kernel always divides by that root
    if not np.isclose(factor, 1):
        q = q * factor
    ends = _first_blind_queries(spans, options.window)
    out = flashmask_attention(
        q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), ends, dropout=options.dropout, causal=True
    )
    return out.reshape([spans.tokens, -1])


def general_attention(
    q: Tensor,
    kv: Tensor,
    queries: Spans,
    keys: Spans,
    heads: AttentionHeads,
    options: AttentionOptions,
    bias: Tensor | None = None,
) -> Tensor:
    if bias is not None or _slides(options, keys) or not _suits_flash(q, heads, options):
        return reference.general_attention(q, kv, queries, keys, heads, options, bias)
    k, v = kv.reshape([keys.tokens, -1, heads.head_dim]).chunk(2, axis=1)
    return _flash(q.reshape([queries.tokens, -1, heads.head_dim]), k, v, queries, keys, options)


def cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float, scale: float | None, cap: float | None = None
) -> TokenLosses:
    """The gradient is scale x (softmax - target), which is made in place in one float32 copy of the logits."""
    if scale is None or cap is not None:
        return reference.cross_entropy(logits, labels, smoothing, scale, cap)
    with paddle.no_grad(), paddle.amp.auto_cast(False):
        wide = logits.detach().astype("float32")
        losses = reference.token_losses(wide, labels, smoothing)
        columns = labels.unsqueeze(1)
        log_total = losses.nll.unsqueeze(1) + paddle.index_sample(wide, columns)
        gradient = wide.subtract_(log_total).exp_().scale_(scale, bias=-scale * smoothing / wide.shape[1])
        at_labels = paddle.index_sample(gradient, columns) - scale * (1 - smoothing)
        paddle._C_ops.put_along_axis_(gradient, columns, at_labels, 1, "assign", True)  # the method reads the indices
        return losses._replace(gradient=gradient.astype(logits.dtype))


def _joined(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """The same elements in fewer tensors."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        group: list[Tensor] = []
        size = 0
        for tensor in (each for each in tensors if each.dtype == dtype):
            if group and size + element_count(tensor) > _JOINED_ELEMENTS:
                yield group[0] if len(group) == 1 else paddle.concat(group)
                group = []
                size = 0
            group.append(tensor.flatten())
            size += element_count(tensor)
        yield group[0] if len(group) == 1 else paddle.concat(group)


def sum_of_squares(tensors: Sequence[Tensor]) -> sums.Sum:
    """The kernel answers in its input's type, where half precision would round or overflow."""
    squares = [paddle._C_ops.squared_l2_norm(tensor.astype("float32")) for tensor in _joined(tensors)]
    return sums.total(paddle.stack(squares)) if squares else 0.0
