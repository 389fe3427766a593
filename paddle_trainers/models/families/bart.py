"""BART."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from paddle_trainers.models.block import (
    BackboneSpec,
    EmbeddingSpec,
    FastPathSpec,
    LMHeadSpec,
    StackSpec,
    describe_layer_norm,
    describe_paddle_block,
    dropout_rate,
    weight_projection,
)
from paddle_trainers.models.family import LM_HEAD_WEIGHT, ExportedWeight, SublayerEnds
from paddle_trainers.models.seq2seq_family import Seq2SeqFamily
from paddle_trainers.models.weight_names import NameTable

if TYPE_CHECKING:
    from paddle import Tensor
    from paddle.nn import Layer
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel

_TORCH_EMBEDDING = "model.shared.weight"


class BartFamily(Seq2SeqFamily):
    model_type = "bart"
    class_prefix = "Bart"
    backbone_name = "bart"
    torch_backbone_name = "model"
    layer_names = NameTable(
        {
            "encoder.encoder_embed_positions": "encoder.embed_positions",
            "encoder.encoder_layernorm_embedding": "encoder.layernorm_embedding",
            "encoder.encoder.layers.*.self_attn": "encoder.layers.*.self_attn",
            "encoder.encoder.layers.*.norm1": "encoder.layers.*.self_attn_layer_norm",
            "encoder.encoder.layers.*.linear1": "encoder.layers.*.fc1",
            "encoder.encoder.layers.*.linear2": "encoder.layers.*.fc2",
            "encoder.encoder.layers.*.norm2": "encoder.layers.*.final_layer_norm",
            "decoder.decoder_embed_positions": "decoder.embed_positions",
            "decoder.decoder_layernorm_embedding": "decoder.layernorm_embedding",
            "decoder.decoder.layers.*.self_attn": "decoder.layers.*.self_attn",
            "decoder.decoder.layers.*.norm1": "decoder.layers.*.self_attn_layer_norm",
            "decoder.decoder.layers.*.cross_attn": "decoder.layers.*.encoder_attn",
            "decoder.decoder.layers.*.norm2": "decoder.layers.*.encoder_attn_layer_norm",
            "decoder.decoder.layers.*.linear1": "decoder.layers.*.fc1",
            "decoder.decoder.layers.*.linear2": "decoder.layers.*.fc2",
            "decoder.decoder.layers.*.norm3": "decoder.layers.*.final_layer_norm",
        }
    )
    outer_names = NameTable({"lm_head_weight": LM_HEAD_WEIGHT})

    size_keys = (
        "encoder_layers",
        "encoder_ffn_dim",
        "encoder_attention_heads",
        "decoder_layers",
        "decoder_ffn_dim",
        "decoder_attention_heads",
    )
    other_keys = (
        "max_position_embeddings",
        "activation_function",
        "scale_embedding",
        "init_std",
        "dropout",
        "attention_dropout",
        "activation_dropout",
    )
    choices = {"activation_function": ("gelu", "relu"), "encoder_layerdrop": (0,), "decoder_layerdrop": (0,)}
    torch_defaults = {"attention_dropout": 0.0, "activation_dropout": 0.0}

    def encoder_layer_count(self, config: PretrainedConfig) -> int:
        return config.encoder_layers

    def model_class(self) -> type[PretrainedModel]:
        from paddlenlp.transformers import BartForConditionalGeneration

        return BartForConditionalGeneration

    def build(self, config: PretrainedConfig) -> PretrainedModel:
        model = super().build(config)
        if config.tie_word_embeddings:  # which PaddleNLP's model does not heed
            model.lm_head_weight = model.bart.shared.weight
        return model

    def fast_path(self, config: PretrainedConfig | None = None) -> FastPathSpec | None:
        from paddle import nn
        from paddlenlp.transformers.bart import modeling

        return FastPathSpec(
            backbone_class=modeling.BartModel,
            describe_backbone=_describe_backbone,
            lm_class=modeling.BartForConditionalGeneration,
            describe_lm_head=_describe_head,
            layer_modules=(modeling,),
            layer_classes=(
                nn.Dropout,
                nn.LayerNorm,
                nn.MultiHeadAttention,
                nn.TransformerDecoder,
                nn.TransformerDecoderLayer,
                nn.TransformerEncoder,
                nn.TransformerEncoderLayer,
            ),
            unsupported_reason=_unsupported_reason,
        )

    def sublayer_ends(self, backbone: Layer) -> list[tuple[SublayerEnds, SublayerEnds]]:
        ends = []
        for layer in backbone.encoder.encoder.layers:
            attention = SublayerEnds(layer.self_attn, layer.dropout1, layer.norm1)
            ends.append((attention, SublayerEnds(layer.norm1, layer.dropout2, layer.norm2)))
        for layer in backbone.decoder.decoder.layers:
            attention = SublayerEnds(layer.self_attn, layer.dropout1, layer.norm1)
            ends.append((attention, SublayerEnds(layer.norm2, layer.dropout3, layer.norm3)))
        return ends

    def untie(self, config: PretrainedConfig, folder: Path) -> None:
        """PaddleNLP's own BART trains the two apart."""
        config.tie_word_embeddings = False

    def add_head_weights(self, weights: dict[str, np.ndarray], head: np.ndarray, config: PretrainedConfig) -> None:
        weights["lm_head_weight"] = head
        weights.setdefault("final_logits_bias", np.zeros((1, config.vocab_size), np.float32))

    def to_torch_layout(self, weights: Mapping[str, Tensor], architecture: str) -> dict[str, ExportedWeight]:
        exported = super().to_torch_layout(weights, architecture)
        if _TORCH_EMBEDDING in exported:  # Untied, transformers keeps each stack's embedding apart too.
            exported["model.encoder.embed_tokens.weight"] = exported[_TORCH_EMBEDDING]
            exported["model.decoder.embed_tokens.weight"] = exported[_TORCH_EMBEDDING]
        else:  # PaddleNLP's model lists the tied weight as its head.
            exported[_TORCH_EMBEDDING] = exported.pop(LM_HEAD_WEIGHT)
        return exported


def _unsupported_reason(model: Layer) -> str | None:
    activation = model.config.activation_function
    return None if activation in ("gelu", "relu") else f"its activation is {activation}"


def _describe_backbone(bart: Layer) -> BackboneSpec:
    return BackboneSpec(
        encoder=_describe_stack(bart.encoder, "encoder"),
        decoder=_describe_stack(bart.decoder, "decoder"),
    )


def _describe_stack(stack: Layer, side: str) -> StackSpec:
    """`side` is "encoder" or "decoder", with which the names of the stack's layers begin."""
    layers = getattr(stack, side).layers
    positions = getattr(stack, f"{side}_embed_positions")
    first_attention = layers[0].self_attn
    activation = stack.config.activation_function
    return StackSpec(
        embedding=EmbeddingSpec(
            tokens=stack.embed_tokens.weight,
            scale=stack.embed_scale,
            positions=positions.weight,
            position_offset=positions.offset,
            norm=describe_layer_norm(getattr(stack, f"{side}_layernorm_embedding")),
            dropout=dropout_rate(getattr(stack, f"{side}_dropout")),
        ),
        blocks=[describe_paddle_block(layer, activation) for layer in layers],
        num_heads=first_attention.num_heads,
        num_kv_heads=first_attention.num_heads,
        head_dim=first_attention.head_dim,
        causal=side == "decoder",
        norm_first=False,
    )


def _describe_head(model: Layer) -> LMHeadSpec:
    return LMHeadSpec(weight_projection(model.lm_head_weight, transposed=True, bias=model.final_logits_bias[0]))


FAMILY = BartFamily()
