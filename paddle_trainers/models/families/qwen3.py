"""Qwen3: a Llama that normalises each head of its queries and keys."""

from dataclasses import replace

from paddle_trainers.models.decoder.family import DecoderFamily, Settings
from paddle_trainers.models.decoder.gguf_form import GGUFForm
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.families.qwen2 import QWEN_DEFAULTS, qwen_layer_slides


class Qwen3Family(DecoderFamily):
    model_type = "qwen3"
    class_prefix = "Qwen3"
    gguf = GGUFForm("qwen3", rope_scalings=("yarn",))
    defaults = {**QWEN_DEFAULTS, "head_dim": 128, "attention_bias": False}

    def options(self, settings: Settings) -> DecoderOptions:
        bias = bool(settings["attention_bias"])
        return replace(super().options(settings), qk_norm="each head", qkv_bias=bias, output_bias=bias)

    def slides(self, settings: Settings, layer: int) -> bool:
        return qwen_layer_slides(settings, layer)


FAMILY = Qwen3Family()
