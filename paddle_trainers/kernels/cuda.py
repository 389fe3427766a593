"""Paddle's own fused GPU operations as our ops. An op with no function here runs its reference."""

from typing import TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.kernels.operands import AttentionHeads, Spans

# isort: split
from paddle.nn.functional.flash_attention import flash_attn_unpadded

Tensor: TypeAlias = paddle.Tensor
fused = paddle.incubate.nn.functional


def add_rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    total = x if update is None else x + update
    return total, fused.fused_rms_norm_ext(total.astype(weight.dtype), weight, epsilon)[0]


def swiglu(gate_up: Tensor) -> Tensor:
    return getattr(paddle.nn.functional, "swiglu", fused.swiglu)(gate_up)


def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, heads: AttentionHeads) -> Tensor:
    def for_whole_head(table: Tensor) -> Tensor:
        return table.tile([1, 2]).astype(qkv.dtype).reshape([1, -1, 1, heads.head_dim])

    q, k, v = (part.unsqueeze(0) for part in heads.split(qkv))
    # Paddle calls the pairing of neighbours "neox"; Llama pairs the two halves.
    q, k, _ = fused.fused_rotary_position_embedding(
        q, k, cos=for_whole_head(cos), sin=for_whole_head(sin), use_neox_rotary_style=False
    )
    return paddle.concat([q, k, v], axis=2).reshape(qkv.shape)


def attention(qkv: Tensor, spans: Spans, heads: AttentionHeads) -> Tensor:
    if qkv.dtype == paddle.float32:  # flash attention exists in half precision only
        return reference.attention(qkv, spans, heads)
    q, k, v = heads.split(qkv)
    offsets = spans.device_offsets
    longest = int(spans.lengths.max())
    out, _ = flash_attn_unpadded(q, k, v, offsets, offsets, longest, longest, heads.head_dim**-0.5, causal=True)
    return out.reshape([spans.tokens, heads.query_width])
