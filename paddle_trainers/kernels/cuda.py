"""Paddle's own fused GPU operations as our ops. An op with no function here runs its reference."""

from typing import TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.kernels.operands import AttentionHeads, AttentionOptions, Spans

# isort: split
from paddle.nn.functional.flash_attention import flash_attn_unpadded

Tensor: TypeAlias = paddle.Tensor
fused = paddle.incubate.nn.functional


def add_rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    if offset:
        return reference.add_rms_norm(x, update, weight, epsilon, offset)
    total = x if update is None else x + update
    return total, fused.fused_rms_norm_ext(total.astype(weight.dtype), weight, epsilon)[0]


def swiglu(gate_up: Tensor) -> Tensor:
    return getattr(paddle.nn.functional, "swiglu", fused.swiglu)(gate_up)


def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, heads: AttentionHeads, interleaved: bool = False) -> Tensor:
    if interleaved or 2 * cos.shape[1] < heads.head_dim:
        return reference.rotary(qkv, cos, sin, heads, interleaved)

    def for_whole_head(table: Tensor) -> Tensor:
        return table.tile([1, 2]).astype(qkv.dtype).reshape([1, -1, 1, heads.head_dim])

    q, k, v = (part.unsqueeze(0) for part in heads.split(qkv))
    # Paddle calls the pairing of neighbours "neox"; Llama pairs the two halves.
    q, k, _ = fused.fused_rotary_position_embedding(
        q, k, cos=for_whole_head(cos), sin=for_whole_head(sin), use_neox_rotary_style=False
    )
    return paddle.concat([q, k, v], axis=2).reshape(qkv.shape)


def attention(qkv: Tensor, spans: Spans, heads: AttentionHeads, options: AttentionOptions) -> Tensor:
    longest = int(spans.lengths.max())
    slides = options.window is not None and options.window < longest
    # This kernel has no float32, no window and no cap.
    if qkv.dtype == paddle.float32 or slides or options.cap is not None:
        return reference.attention(qkv, spans, heads, options)
    q, k, v = heads.split(qkv)
    offsets = spans.device_offsets
    out, _ = flash_attn_unpadded(
        q, k, v, offsets, offsets, longest, longest, options.scale, options.dropout, causal=options.causal
    )
    return out.reshape([spans.tokens, heads.query_width])
