"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values."""

from __future__ import annotations

from typing import TYPE_CHECKING

from paddle_trainers.models.decoder_family import DecoderFamily

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedModel


class Qwen2Family(DecoderFamily):
    model_type = "qwen2"
    class_prefix = "Qwen2"
    backbone_name = "qwen2"
    choices = {key: values for key, values in DecoderFamily.choices.items() if key != "attention_dropout"}
    fixed_torch_settings = {"use_sliding_window": False}

    def model_class(self) -> type[PretrainedModel]:
        from paddlenlp.transformers import Qwen2ForCausalLM

        return Qwen2ForCausalLM


FAMILY = Qwen2Family()
