"""T5, and its later forms with a gated feed-forward, such as Flan-T5."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paddle_trainers.errors import UserError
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

    def encoder_layer_count(self, config: PretrainedConfig) -> int:
        return config.num_layers

    def model_class(self) -> type[PretrainedModel]:
        from paddlenlp.transformers import T5ForConditionalGeneration

        return T5ForConditionalGeneration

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


FAMILY = T5Family()
