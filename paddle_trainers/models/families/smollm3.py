"""SmolLM3: a Llama with no positions in every fourth layer."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_trainers.errors import UserError
from paddle_trainers.models.decoder.family import DecoderFamily, Settings, layer_type_slides
from paddle_trainers.models.decoder.gguf_form import GGUFForm, GGUFKeys, differs_in_llama_cpp
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.rope import Rope


class SmolLM3Family(DecoderFamily):
    model_type = "smollm3"
    class_prefix = "SmolLM3"
    gguf = GGUFForm("smollm3", pairs_neighbours=True, rope_scalings=("yarn",))
    defaults = {
        **DecoderFamily.defaults,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "mlp_bias": False,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
    }

    def options(self, settings: Settings) -> DecoderOptions:
        bias = bool(settings["attention_bias"])
        return replace(super().options(settings), qkv_bias=bias, output_bias=bias, mlp_bias=bool(settings["mlp_bias"]))

    def read_settings(self, settings: dict[str, Any], path: Path) -> dict[str, Any]:
        settings = super().read_settings(settings, path)
        if settings["no_rope_layers"] and len(settings["no_rope_layers"]) < settings["num_hidden_layers"]:
            raise UserError(f"{path}: no_rope_layers must have an entry for each of the num_hidden_layers. Correct it.")
        return settings

    def slides(self, settings: Settings, layer: int) -> bool:
        by_default = bool(settings["use_sliding_window"]) and not _has_rope(settings, layer)
        return layer_type_slides(settings, layer, otherwise=by_default)

    def ropes(self, settings: Settings) -> list[Rope | None]:
        return [rope if _has_rope(settings, layer) else None for layer, rope in enumerate(super().ropes(settings))]

    def gguf_keys(self, settings: Settings) -> GGUFKeys:
        if any(_has_rope(settings, layer) != (layer % 4 != 3) for layer in range(settings["num_hidden_layers"])):
            raise differs_in_llama_cpp("no RoPE in other layers than every fourth")
        return {}


def _has_rope(settings: Settings, layer: int) -> bool:
    if settings["no_rope_layers"]:
        return bool(settings["no_rope_layers"][layer])  # against its name, it has a 1 for each layer with RoPE
    return (layer + 1) % settings["no_rope_layer_interval"] != 0


FAMILY = SmolLM3Family()
