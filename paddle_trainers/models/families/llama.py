"""Llama 1 to 3, and the models that are stored as one, such as SmolLM2."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_trainers.errors import UserError
from paddle_trainers.models.block import (
    AttentionSpec,
    BackboneSpec,
    BlockSpec,
    EmbeddingSpec,
    FastPathSpec,
    LMHeadSpec,
    MLPSpec,
    NormSpec,
    RotarySpec,
    SeedOrder,
    StackSpec,
    projections,
    weight_projection,
)
from paddle_trainers.models.decoder_family import DecoderFamily

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel

# The kinds of RoPE scaling that PaddleNLP's Llama computes, and the keys that each needs.
_ROPE_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_STOCK_ONLY_FLAGS = (
    "alibi",
    "use_long_sequence_strategies",
    "fuse_attention_qkv",
    "fuse_attention_ffn",
    "sequence_parallel",
)


class LlamaFamily(DecoderFamily):
    model_type = "llama"
    class_prefix = "Llama"
    backbone_name = "llama"

    def read_rope_scaling(self, rope_type: str, rope: Mapping[str, Any], path: Path) -> dict[str, Any]:
        if rope_type not in _ROPE_KEYS:
            return super().read_rope_scaling(rope_type, rope, path)
        for key in _ROPE_KEYS[rope_type]:
            if key not in rope:
                raise UserError(
                    f"{path}: RoPE scaling of type {rope_type!r} needs {key}. Restore the file from its source."
                )
        if rope_type == "linear":
            return {"rope_scaling_type": rope_type, "rope_scaling_factor": rope["factor"]}
        values = {key: rope[key] for key in _ROPE_KEYS[rope_type]}
        return {"rope_scaling": {"rope_type": rope_type, **values}}

    def torch_rope_scaling(self, config: PretrainedConfig) -> dict[str, Any] | None:
        if getattr(config, "rope_scaling", None):
            return config.rope_scaling
        if config.rope_scaling_type:
            return {"rope_type": "linear", "factor": float(config.rope_scaling_factor)}
        return None

    def model_class(self) -> type[PretrainedModel]:
        from paddlenlp.transformers import LlamaForCausalLM

        return LlamaForCausalLM

    def build(self, config: PretrainedConfig) -> PretrainedModel:
        from paddle_trainers.models.patches import build_with_one_rotary_table

        return build_with_one_rotary_table(self.model_class(), config)

    def fast_path(self) -> FastPathSpec | None:
        from paddlenlp.transformers.llama import modeling

        return FastPathSpec(
            backbone_class=modeling.LlamaModel,
            describe_backbone=_describe_backbone,
            lm_class=modeling.LlamaForCausalLM,
            describe_lm_head=_describe_head,
            layer_modules=(modeling,),
            unsupported_reason=_unsupported_reason,
        )


def _unsupported_reason(model: Layer) -> str | None:
    for flag in _STOCK_ONLY_FLAGS:
        if getattr(model.config, flag, False):
            return f"the model's config sets {flag}"
    if model.config.rope_scaling_type == "dynamic_ntk":
        return "the model's RoPE scaling depends on the batch's length"
    for path, layer in model.named_sublayers():
        if getattr(layer, "bias", None) is not None:
            return f"its layer {path} has a bias"
    return None


def _describe_backbone(llama: Layer) -> BackboneSpec:
    config = llama.config
    epsilon = config.rms_norm_eps
    rotary = llama.layers[0].self_attn.rotary_emb
    decoder = StackSpec(
        embedding=EmbeddingSpec(llama.embed_tokens.weight),
        blocks=[_describe_block(layer, epsilon) for layer in llama.layers],
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        causal=True,
        norm_first=True,
        rotary=RotarySpec(rotary.cos_cached, rotary.sin_cached),
        final_norm=NormSpec(llama.norm.weight, None, epsilon),
        seed_order=SeedOrder.NONE,
    )
    return BackboneSpec(decoder=decoder)


def _describe_block(layer: Layer, epsilon: float) -> BlockSpec:
    attention = layer.self_attn
    mlp = layer.mlp
    *qkv, output = projections(attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
    gate, up, down = projections(mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    return BlockSpec(
        attention=AttentionSpec(NormSpec(layer.input_layernorm.weight, None, epsilon), qkv, output),
        mlp=MLPSpec(NormSpec(layer.post_attention_layernorm.weight, None, epsilon), [gate, up], down, "silu"),
    )


def _describe_head(model: Layer) -> LMHeadSpec:
    return LMHeadSpec(weight_projection(model.lm_head.weight, transposed=model.lm_head.transpose_y))


FAMILY = LlamaFamily()
