"""All that differs between the causal language models of our families. Imports no Paddle."""

from dataclasses import dataclass
from typing import Literal

from paddle_trainers.models.rope import Rope


@dataclass(frozen=True)
class DecoderOptions:
    """The defaults give a Llama. Each sublayer f, attention and then the MLP, adds this to its input x:

    residual_scale x dropout(output_norm(f(input_norm(x))))
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    windows: tuple[int | None, ...]  # of each layer: how many keys a query sees, its own included
    ropes: tuple[Rope | None, ...]  # of each layer

    embedding_scale: float = 1.0
    learned_positions: int | None = None  # the rows of a table that is added to the embedding

    layer_norm: bool = False  # LayerNorm with a bias, in the place of RMSNorm
    norm_offset: float = 0.0  # an RMSNorm multiplies by its weight + this
    input_norms: bool = True
    output_norms: bool = False
    residual_scale: float = 1.0

    attention_scale: float | None = None  # head_dim ** -0.5 if None
    attention_cap: float | None = None  # a score s becomes cap x tanh(s / cap)
    qk_norm: Literal["each head", "all heads"] | None = None
    joined_qkv: bool = False  # one linear layer makes the queries, keys and values
    qkv_bias: bool = False
    output_bias: bool = False

    activation: str = "silu"  # by its name in the kernels
    gate: Literal["separate", "joined"] | None = "separate"  # joined: one linear layer makes the gate and the values
    mlp_bias: bool = False

    logit_scale: float = 1.0
    logit_cap: float | None = None

    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0

    @property
    def num_layers(self) -> int:
        return len(self.windows)
