"""How a family describes its layers to the one Transformer block of the fast path, runners/transformer.py.

A description holds the model's own parameters, its dropout rates (0 in evaluation mode) and LoRA's dropout seeds. So it
is made anew for each batch. This module imports Paddle only once a description is made.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from paddle import Tensor
    from paddle.nn import Layer

    from paddle_trainers.kernels.projection import Projection
    from paddle_trainers.models.rope import Rope


@dataclass
class NormSpec:
    """LayerNorm, or RMSNorm if there is no bias."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float
    offset: float = 0.0  # an RMSNorm multiplies by its weight + this


@dataclass(eq=False)
class RotaryTables:
    """A model's own. Each reshapes to [positions, head_dim], with each angle in both halves of its row."""

    cos: Tensor
    sin: Tensor


@dataclass
class AttentionSpec:
    norm: NormSpec | None
    qkv: list[Projection]  # the query's, the key's and the value's, or one for all three
    output: Projection
    weights_dropout: float = 0.0
    output_dropout: float = 0.0
    output_norm: NormSpec | None = None
    q_norm: NormSpec | None = None  # with `k_norm`: RMSNorms of each head, or of all, by the size of the weight
    k_norm: NormSpec | None = None
    rotary: Rope | RotaryTables | None = None
    window: int | None = None  # how many keys a query sees, its own included


@dataclass
class MLPSpec:
    """output(activation(up(x))), or output(activation(gate(x)) x up(x)) where `inputs` make twice as many columns."""

    norm: NormSpec | None
    inputs: list[Projection]  # [up], [gate, up], or one for both
    output: Projection
    activation: str  # silu, relu, gelu or gelu_tanh
    activation_dropout: float = 0.0
    output_dropout: float = 0.0
    output_norm: NormSpec | None = None


@dataclass
class BlockSpec:
    attention: AttentionSpec
    mlp: MLPSpec
    cross_attention: AttentionSpec | None = None  # to an encoder's output, between the other two


@dataclass
class EmbeddingSpec:
    """dropout(norm(tokens x scale + token types + positions)), of the parts that are there. Tables are [ids, width]."""

    tokens: Tensor
    scale: float = 1.0
    token_types: Tensor | None = None
    positions: Tensor | None = None
    position_offset: int = 0  # the row of `positions` that stands for position 0
    norm: NormSpec | None = None
    dropout: float = 0.0
    # From the ids and their rows of `tokens` to the rows that go on, in plain Paddle.
    epilogue: Callable[[np.ndarray, Tensor], Tensor] | None = None


@dataclass
class RelativeBiasSpec:
    """A learned bias of the self-attention scores by the bucket of the distance. All blocks share it."""

    table: Tensor  # [buckets, heads]
    max_distance: int = 128


class SeedOrder(Enum):
    """In which order a pass draws its dropout seeds from NumPy's global generator, whatever the rates are.

    Another order gives other masks, so a family keeps its order for good: its runs then resume and repeat exactly.
    """

    BLOCKS_FIRST = auto()  # six for each block, then six that begin with the embedding's and the final dropout's
    EMBEDDING_FIRST = auto()  # one, then three for each block: the attention's weights and output, and the MLP's output
    NONE = auto()  # for a stack that has no dropout


@dataclass
class StackSpec:
    """An encoder or a decoder. A sublayer f gives x + f(norm(x)) with `norm_first`, and norm(x + f(x)) without."""

    embedding: EmbeddingSpec
    blocks: list[BlockSpec]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    causal: bool
    norm_first: bool
    attention_scale: float | None = None  # head_dim ** -0.5 if None
    attention_cap: float | None = None  # a score s becomes cap x tanh(s / cap)
    residual_scale: float = 1.0  # multiplies each sublayer's output
    relative_bias: RelativeBiasSpec | None = None
    final_norm: NormSpec | None = None
    final_dropout: float = 0.0
    seed_order: SeedOrder = SeedOrder.BLOCKS_FIRST


@dataclass
class BackboneSpec:
    encoder: StackSpec | None = None
    decoder: StackSpec | None = None


@dataclass
class LMHeadSpec:
    """logits = projection(hidden x input_scale), and with a `cap`, cap x tanh(logits / cap)."""

    projection: Projection
    input_scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class FastPathSpec:
    """All that a family gives to run on the fast path.

    A model takes that path only if it is what the description assumes: it has no hook, and each of its layers is a
    linear layer, an embedding, a list, one of `layer_classes`, or of a class defined in one of `layer_modules`.
    """

    backbone_class: type[Layer]
    describe_backbone: Callable[[Layer], BackboneSpec]
    lm_class: type[Layer] | None = None  # the language model whose `forward` the backbone and the head compute
    describe_lm_head: Callable[[Layer], LMHeadSpec] | None = None  # is given the language model
    layer_modules: tuple[ModuleType, ...] = ()
    layer_classes: tuple[type[Layer], ...] = ()
    # Given the language model or the backbone: what its config or layers ask for that the description leaves out.
    unsupported_reason: Callable[[Layer], str | None] | None = None


def projections(*linears: Layer) -> list[Projection]:
    """Linear layers as the kernels take them. Each that has LoRA with dropout draws its seed now, in this order."""
    from paddle_trainers.kernels.projection import projection_of

    return [projection_of(linear) for linear in linears]


def weight_projection(weight: Tensor, *, transposed: bool, bias: Tensor | None = None) -> Projection:
    """For a weight that is no linear layer's, such as an embedding table that is also the head."""
    from paddle_trainers.kernels.projection import Projection

    return Projection(weight, transposed, bias=bias)


def describe_embedding(layer: Layer) -> EmbeddingSpec:
    """A causal language model's table of tokens. A layer that stands in for one describes itself."""
    return layer.describe() if hasattr(layer, "describe") else EmbeddingSpec(layer.weight)


def head_projection(lm_head: Layer) -> Projection:
    """A causal language model's head."""
    from paddle_trainers.kernels.projection import ProjectionLayer

    if isinstance(lm_head, ProjectionLayer):
        return lm_head.projection()
    return weight_projection(lm_head.weight, transposed=getattr(lm_head, "transpose_y", False))


def dropout_rate(dropout: Layer) -> float:
    """Of an nn.Dropout, as the model is now."""
    return dropout.p if dropout.training else 0.0


def describe_layer_norm(norm: Layer) -> NormSpec:
    return NormSpec(norm.weight, norm.bias, norm._epsilon)  # Paddle has no public name for it


def describe_paddle_block(layer: Layer, activation: str) -> BlockSpec:
    """Paddle's own TransformerEncoderLayer or TransformerDecoderLayer.

    The order of the parts below is the order of LoRA's dropout seeds, and must stay.
    """
    is_decoder = hasattr(layer, "cross_attn")
    cross_attention = _describe_attention(layer.cross_attn, layer.norm2, layer.dropout2) if is_decoder else None
    up, down = projections(layer.linear1, layer.linear2)
    mlp = MLPSpec(
        norm=describe_layer_norm(layer.norm3 if is_decoder else layer.norm2),
        inputs=[up],
        output=down,
        activation=activation,
        activation_dropout=dropout_rate(layer.dropout),
        output_dropout=dropout_rate(layer.dropout3 if is_decoder else layer.dropout2),
    )
    attention = _describe_attention(layer.self_attn, layer.norm1, layer.dropout1)
    return BlockSpec(attention, mlp, cross_attention)


def _describe_attention(attention: Layer, norm: Layer, output_dropout: Layer) -> AttentionSpec:
    *qkv, output = projections(attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj)
    return AttentionSpec(
        norm=describe_layer_norm(norm),
        qkv=qkv,
        output=output,
        weights_dropout=attention.dropout if attention.training else 0.0,
        output_dropout=dropout_rate(output_dropout),
    )
