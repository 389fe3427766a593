"""T5, and its later forms with a gated feed-forward, such as Flan-T5."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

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
    RelativeBiasSpec,
    StackSpec,
    dropout_rate,
    projections,
    weight_projection,
)
from paddle_trainers.models.family import LM_HEAD_WEIGHT, SublayerEnds
from paddle_trainers.models.seq2seq_family import Seq2SeqFamily
from paddle_trainers.models.weights import StoredWeights

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel

# From feed_forward_proj to the activation's name in the kernels.
_ACTIVATIONS = {"relu": "relu", "gated-gelu": "gelu_tanh", "gated-silu": "silu"}


class T5Family(Seq2SeqFamily):
    model_type = "t5"
    class_prefix = "T5"
    backbone_name = "t5"
    torch_backbone_name = ""
    table_names = (*Seq2SeqFamily.table_names, "relative_attention_bias")

    size_keys = ("d_kv", "d_ff", "num_layers", "num_decoder_layers", "num_heads")
    other_keys = (
        "relative_attention_num_buckets",
        "dropout_rate",
        "layer_norm_epsilon",
        "initializer_factor",
        "feed_forward_proj",
    )
    choices = {"feed_forward_proj": tuple(_ACTIVATIONS), "relative_attention_max_distance": (128,)}
    torch_defaults = {"decoder_start_token_id": 0}

    def read_settings(self, settings: dict[str, Any], path: Path) -> dict[str, Any]:
        settings = dict(super().read_settings(settings, path))
        # transformers 5 says here what tie_word_embeddings says to PaddleNLP: the output is scaled by d_model ** -0.5.
        if "scale_decoder_outputs" in settings:
            settings["tie_word_embeddings"] = settings.pop("scale_decoder_outputs")
        return settings

    def model_settings(self, settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        kept = super().model_settings(settings, folder)
        if kept.get("bos_token_id") is None:  # PaddleNLP's T5 starts its decoder with this one
            kept["bos_token_id"] = kept["decoder_start_token_id"]
        return kept

    def decoder_start_id(self, config: PretrainedConfig) -> int | None:
        start_id = getattr(config, "decoder_start_token_id", None)
        return config.pad_token_id if start_id is None else start_id

    def attention_dropout(self, config: PretrainedConfig) -> float:
        return config.dropout_rate

    def encoder_layer_count(self, config: PretrainedConfig) -> int:
        return config.num_layers

    def model_class(self) -> type[PretrainedModel]:
        from paddlenlp.transformers import T5ForConditionalGeneration

        return T5ForConditionalGeneration

    def fast_path(self, config: PretrainedConfig | None = None) -> FastPathSpec | None:
        from paddle import nn
        from paddlenlp.transformers import activations
        from paddlenlp.transformers.t5 import modeling

        return FastPathSpec(
            backbone_class=modeling.T5Model,
            describe_backbone=_describe_backbone,
            lm_class=modeling.T5ForConditionalGeneration,
            describe_lm_head=_describe_head,
            layer_modules=(modeling, activations),
            layer_classes=(nn.Dropout,),
        )

    def sublayer_ends(self, backbone: Layer) -> list[tuple[SublayerEnds, SublayerEnds]]:
        ends = []
        for block in (*backbone.encoder.block, *backbone.decoder.block):
            attention = block.layer[0]
            feed_forward = block.layer[-1]
            ends.append(
                (
                    SublayerEnds(attention.layer_norm, attention.dropout),
                    SublayerEnds(feed_forward.layer_norm, feed_forward.dropout),
                )
            )
        return ends

    def head_as_table(self, head: np.ndarray, stored: StoredWeights) -> np.ndarray:
        return head if stored.from_torch else head.T

    def untie(self, config: PretrainedConfig, folder: Path) -> None:
        """The same key decides whether the output is scaled, so there is no telling which was meant."""
        raise UserError(
            f"{folder} holds a head of its own, and its config.json ties the head to the embedding. Correct it."
        )

    def add_head_weights(self, weights: dict[str, np.ndarray], head: np.ndarray, config: PretrainedConfig) -> None:
        if not config.tie_word_embeddings:
            weights[LM_HEAD_WEIGHT] = head.T

    def is_ignored(self, name: str) -> bool:
        """The first T5 files hold a table for cross-attention, which no version of the model reads."""
        return name == "t5.decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def _describe_backbone(t5: Layer) -> BackboneSpec:
    return BackboneSpec(encoder=_describe_stack(t5.encoder), decoder=_describe_stack(t5.decoder))


def _describe_stack(stack: Layer) -> StackSpec:
    first_attention = stack.block[0].layer[0].SelfAttention
    activation = _ACTIVATIONS[stack.config.feed_forward_proj]
    return StackSpec(
        embedding=EmbeddingSpec(stack.embed_tokens.weight, dropout=dropout_rate(stack.dropout)),
        blocks=[_describe_block(block, activation) for block in stack.block],
        num_heads=first_attention.n_heads,
        num_kv_heads=first_attention.n_heads,
        head_dim=first_attention.key_value_proj_dim,
        causal=stack.is_decoder,
        norm_first=True,
        attention_scale=1.0,
        relative_bias=RelativeBiasSpec(first_attention.relative_attention_bias.weight),
        final_norm=_describe_norm(stack.final_layer_norm),
        final_dropout=dropout_rate(stack.dropout),
    )


def _describe_block(block: Layer, activation: str) -> BlockSpec:
    sublayers = list(block.layer)
    attention = _describe_attention(sublayers[0], sublayers[0].SelfAttention)
    cross_attention = _describe_attention(sublayers[1], sublayers[1].EncDecAttention) if block.is_decoder else None
    return BlockSpec(attention, _describe_mlp(sublayers[-1], activation), cross_attention)


def _describe_attention(sublayer: Layer, attention: Layer) -> AttentionSpec:
    *qkv, output = projections(attention.q, attention.k, attention.v, attention.o)
    return AttentionSpec(
        norm=_describe_norm(sublayer.layer_norm),
        qkv=qkv,
        output=output,
        weights_dropout=attention.dropout if attention.training else 0.0,
        output_dropout=dropout_rate(sublayer.dropout),
    )


def _describe_mlp(sublayer: Layer, activation: str) -> MLPSpec:
    dense = sublayer.DenseReluDense
    input_layers = [dense.wi] if hasattr(dense, "wi") else [dense.wi_0, dense.wi_1]
    *inputs, output = projections(*input_layers, dense.wo)
    return MLPSpec(
        norm=_describe_norm(sublayer.layer_norm),
        inputs=inputs,
        output=output,
        activation=activation,
        activation_dropout=dropout_rate(dense.dropout),
        output_dropout=dropout_rate(sublayer.dropout),
    )


def _describe_norm(norm: Layer) -> NormSpec:
    return NormSpec(norm.weight, None, norm.variance_epsilon)


def _describe_head(model: Layer) -> LMHeadSpec:
    if model.config.tie_word_embeddings:
        tied = weight_projection(model.t5.shared.weight, transposed=True)
        return LMHeadSpec(tied, input_scale=model.config.d_model**-0.5)
    (projection,) = projections(model.lm_head)
    return LMHeadSpec(projection)


FAMILY = T5Family()
