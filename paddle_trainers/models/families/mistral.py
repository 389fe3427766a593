"""Mistral and Mistral NeMo: a Llama whose attention may keep to a sliding window."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from paddle_trainers.models.decoder.family import DecoderFamily, Settings, layer_type_slides
from paddle_trainers.models.decoder.gguf_form import GGUFForm
from paddle_trainers.models.decoder.paddlenlp import PaddleNLPDecoderFamily

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig


class MistralFamily(PaddleNLPDecoderFamily):
    model_type = "mistral"
    class_prefix = "Mistral"
    gguf = GGUFForm("llama", pairs_neighbours=True, rope_scalings=("yarn",))
    question_answering_backbone_name = "model"
    defaults = {
        **DecoderFamily.defaults,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def slides(self, settings: Settings, layer: int) -> bool:
        return layer_type_slides(settings, layer, otherwise=True)

    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        """transformers takes a config that has the key layer_types for a Ministral, which honours it."""
        layer_types = getattr(config, "layer_types", None)
        return super().torch_settings(config, tied) | ({"layer_types": layer_types} if layer_types else {})

    def paddlenlp_computes(self, settings: Settings) -> bool:
        unknown_keys = ("tie_word_embeddings", "rope_scaling", "attention_dropout")
        return super().paddlenlp_computes(settings) and not any(settings[key] for key in unknown_keys)


FAMILY = MistralFamily()
