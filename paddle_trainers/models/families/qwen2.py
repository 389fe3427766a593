"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values."""

from dataclasses import replace

from paddle_trainers.models.decoder.family import DecoderFamily, Settings, layer_type_slides
from paddle_trainers.models.decoder.gguf_form import GGUFForm
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.decoder.paddlenlp import PaddleNLPDecoderFamily

QWEN_DEFAULTS = {
    **DecoderFamily.defaults,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}


def qwen_layer_slides(settings: Settings, layer: int) -> bool:
    is_late = layer >= settings["max_window_layers"]
    return bool(settings["use_sliding_window"]) and layer_type_slides(settings, layer, otherwise=is_late)


class Qwen2Family(PaddleNLPDecoderFamily):
    model_type = "qwen2"
    class_prefix = "Qwen2"
    gguf = GGUFForm("qwen2", rope_scalings=("yarn",), has_biases=True, has_own_head_dim=False)
    defaults = QWEN_DEFAULTS

    def options(self, settings: Settings) -> DecoderOptions:
        return replace(super().options(settings), qkv_bias=True)

    def slides(self, settings: Settings, layer: int) -> bool:
        return qwen_layer_slides(settings, layer)

    def paddlenlp_computes(self, settings: Settings) -> bool:
        return super().paddlenlp_computes(settings) and not settings["rope_scaling"]


FAMILY = Qwen2Family()
