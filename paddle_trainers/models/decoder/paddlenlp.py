"""The families that PaddleNLP also defines. A model gets PaddleNLP's class if that computes it, and else ours.

Both have the same weights under the same names. Only PaddleNLP's can be split by its tensor and pipeline parallelism.
"""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paddle_trainers.errors import UserError
from paddle_trainers.models.block import (
    AttentionSpec,
    BackboneSpec,
    BlockSpec,
    FastPathSpec,
    LMHeadSpec,
    MLPSpec,
    NormSpec,
    RotaryTables,
    SeedOrder,
    StackSpec,
    describe_embedding,
    head_projection,
    projections,
)
from paddle_trainers.models.decoder.family import DecoderFamily, Settings
from paddle_trainers.models.weights import NamedArray

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel

_STOCK_ONLY_FLAGS = (
    "alibi",
    "use_long_sequence_strategies",
    "fuse_attention_qkv",
    "fuse_attention_ffn",
    "sequence_parallel",
)


class PaddleNLPDecoderFamily(DecoderFamily):
    def paddlenlp_computes(self, settings: Settings) -> bool:
        """Whether PaddleNLP's class computes this model. It would ignore any key that it does not know."""
        options = self.options(settings)
        return (
            options.num_heads * options.head_dim == options.hidden_size
            and options.activation == "silu"
            and not (options.output_bias or options.mlp_bias or any(options.windows))
        )

    def model_class(self) -> type[PretrainedModel]:
        from paddlenlp import transformers

        return getattr(transformers, self.architecture)

    def paddle_config(self, settings: Settings, folder: Path, overrides: Settings) -> PretrainedConfig:
        if not self.paddlenlp_computes(settings):
            self.check_exportable(settings)  # our class lacks the same features as transformers'
            return super().paddle_config(settings, folder, overrides)
        unfused = {"fuse_attention_qkv": False, "fuse_attention_ffn": False}
        return self.model_class().config_class(**{**settings, **unfused, **overrides})

    def _is_paddlenlps(self, config: PretrainedConfig | None) -> bool:
        return config is None or isinstance(config, self.model_class().config_class)

    def build(self, config: PretrainedConfig) -> PretrainedModel:
        from paddle_trainers.models.patches import build_with_one_rotary_table

        if self._is_paddlenlps(config):
            return build_with_one_rotary_table(self.model_class(), config)
        return super().build(config)

    def fast_path(self, config: PretrainedConfig | None = None) -> FastPathSpec | None:
        from paddlenlp.transformers.activations import SiLUActivation

        if not self._is_paddlenlps(config):
            return super().fast_path(config)
        modeling = import_module(self.model_class().__module__)
        return FastPathSpec(
            backbone_class=getattr(modeling, f"{self.class_prefix}Model"),
            describe_backbone=_describe_backbone,
            lm_class=self.model_class(),
            describe_lm_head=_describe_head,
            layer_modules=(modeling,),
            layer_classes=(SiLUActivation,),
            unsupported_reason=_unsupported_reason,
        )

    def check_exportable(self, settings: Settings) -> None:
        features = [key for key in ("alibi", "use_long_sequence_strategies") if settings.get(key)]
        if settings.get("rope_scaling_type") not in (None, "linear"):
            features.append("rope_scaling_type")
        if features:
            raise UserError(
                f"The model has {features[0]}={settings[features[0]]!r}, which transformers cannot express. "
                "Load the run with PaddleNLP instead."
            )

    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        settings = super().torch_settings(config, tied)
        settings["head_dim"] = settings["head_dim"] or config.hidden_size // config.num_attention_heads
        return settings

    def split_weight(self, name: str, array: np.ndarray, config: PretrainedConfig) -> Iterator[NamedArray]:
        """Undoes PaddleNLP's fuse_attention_ffn and fuse_attention_qkv."""
        if ".gate_up_fused_proj." in name:
            gate, up = np.split(array, 2, axis=-1)
            yield name.replace("gate_up_fused", "gate"), gate
            yield name.replace("gate_up_fused", "up"), up
        elif ".qkv_proj." in name:
            # The columns are each group's query heads, then its key head, then its value head.
            head_dim = config.hidden_size // config.num_attention_heads
            leading_shape = array.shape[:-1]
            groups = array.reshape(*leading_shape, config.num_key_value_heads, -1)
            parts = np.split(groups, [-2 * head_dim, -head_dim], axis=-1)
            for letter, columns in zip("qkv", parts, strict=True):
                yield name.replace("qkv", letter), columns.reshape(*leading_shape, -1)
        else:
            yield name, array


def _unsupported_reason(model: Layer) -> str | None:
    for flag in _STOCK_ONLY_FLAGS:
        if getattr(model.config, flag, False):
            return f"the model's config sets {flag}"
    if getattr(model.config, "rope_scaling_type", None) == "dynamic_ntk":
        return "the model's RoPE scaling depends on the batch's length"
    return None


def _describe_backbone(backbone: Layer) -> BackboneSpec:
    config = backbone.config
    rotary = backbone.layers[0].self_attn.rotary_emb
    tables = RotaryTables(rotary.cos_cached, rotary.sin_cached)
    blocks = [_describe_block(layer, config.rms_norm_eps, tables) for layer in backbone.layers]
    decoder = StackSpec(
        embedding=describe_embedding(backbone.embed_tokens),
        blocks=blocks,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        causal=True,
        norm_first=True,
        final_norm=NormSpec(backbone.norm.weight, None, config.rms_norm_eps),
        seed_order=SeedOrder.BLOCKS_FIRST if blocks[0].attention.weights_dropout else SeedOrder.NONE,
    )
    return BackboneSpec(decoder=decoder)


def _describe_block(layer: Layer, epsilon: float, tables: RotaryTables) -> BlockSpec:
    attention = layer.self_attn
    mlp = layer.mlp
    *qkv, output = projections(attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
    gate, up, down = projections(mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    dropout = getattr(attention, "attention_dropout", 0.0) if attention.training else 0.0  # only Qwen2 has it
    return BlockSpec(
        AttentionSpec(NormSpec(layer.input_layernorm.weight, None, epsilon), qkv, output, dropout, rotary=tables),
        MLPSpec(NormSpec(layer.post_attention_layernorm.weight, None, epsilon), [gate, up], down, "silu"),
    )


def _describe_head(model: Layer) -> LMHeadSpec:
    return LMHeadSpec(head_projection(model.lm_head))
