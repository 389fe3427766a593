"""Mistral, where its sliding window is no shorter than its context."""

from __future__ import annotations

from typing import TYPE_CHECKING

from paddle_trainers.models.decoder_family import DecoderFamily

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedModel


class MistralFamily(DecoderFamily):
    model_type = "mistral"
    class_prefix = "Mistral"
    backbone_name = "mistral"
    question_answering_backbone_name = "model"
    choices = {**DecoderFamily.choices, "tie_word_embeddings": (None, False)}
    slides_by_default = True
    fixed_torch_settings = {"sliding_window": None}

    def model_class(self) -> type[PretrainedModel]:
        from paddlenlp.transformers import MistralForCausalLM

        return MistralForCausalLM


FAMILY = MistralFamily()
