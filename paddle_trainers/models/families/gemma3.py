"""Gemma 3 without a vision tower: Gemma 2 with QK norm, and with another RoPE in the layers that have a window."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_trainers.models.decoder.family import FULL, SLIDING, Settings, layer_type_slides
from paddle_trainers.models.decoder.gguf_form import GGUFForm, GGUFKeys
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.families.gemma2 import Gemma2Family, check_gguf_query_scale
from paddle_trainers.models.family import unsupported_feature
from paddle_trainers.models.rope import Rope, make_rope


class Gemma3Family(Gemma2Family):
    model_type = "gemma3_text"
    class_prefix = "Gemma3Text"
    architecture = "Gemma3ForCausalLM"
    gguf = GGUFForm("gemma3", activation="gelu_tanh", rope_scalings=("linear",), window_period=6)
    torch_heads = {"sequence": "score"}
    defaults = {
        **Gemma2Family.defaults,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }

    def options(self, settings: Settings) -> DecoderOptions:
        # transformers reads attn_logit_softcapping for this family, and does not apply it.
        return replace(super().options(settings), qk_norm="each head", attention_cap=None)

    def slides(self, settings: Settings, layer: int) -> bool:
        return layer_type_slides(settings, layer, otherwise=(layer + 1) % settings["sliding_window_pattern"] != 0)

    def ropes(self, settings: Settings) -> list[Rope | None]:
        local = make_rope(settings["rope_local_base_freq"], settings["head_dim"])
        return [local if self.slides(settings, layer) else rope for layer, rope in enumerate(super().ropes(settings))]

    def read_rope(self, settings: Settings, path: Path) -> dict[str, Any]:
        """transformers 5 has `rope_parameters` for each type of layer."""
        by_layer_type = settings.get("rope_parameters") or {}
        local = by_layer_type.get(SLIDING) or {}
        if local.get("rope_type", "default") != "default":
            raise unsupported_feature(path, "RoPE scaling in the layers with a window")
        found = super().read_rope({**settings, "rope_parameters": by_layer_type.get(FULL)}, path)
        return {**found, "rope_local_base_freq": local.get("rope_theta", settings["rope_local_base_freq"])}

    def gguf_keys(self, settings: Settings) -> GGUFKeys:
        check_gguf_query_scale(settings, largest_layer_count=62)
        return {
            "rope.freq_base_swa": float(settings["rope_local_base_freq"]),
            "final_logit_softcapping": float(settings["final_logit_softcapping"] or 0),
        }


FAMILY = Gemma3Family()
