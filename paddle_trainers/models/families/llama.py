"""Llama 1 to 3, and the models that are stored as one, such as SmolLM2."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_trainers.models.decoder.family import DecoderFamily, Settings
from paddle_trainers.models.decoder.gguf_form import GGUFForm
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.decoder.paddlenlp import PaddleNLPDecoderFamily
from paddle_trainers.models.rope import ORIGINAL_LENGTH

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig

_LLAMA3_KEYS = ("rope_type", "factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH)


class LlamaFamily(PaddleNLPDecoderFamily):
    model_type = "llama"
    class_prefix = "Llama"
    gguf = GGUFForm("llama", pairs_neighbours=True, rope_scalings=("linear", "llama3", "yarn"), has_biases=True)
    defaults = {**DecoderFamily.defaults, "attention_bias": False, "mlp_bias": False}

    def options(self, settings: Settings) -> DecoderOptions:
        bias = bool(settings["attention_bias"])
        return replace(super().options(settings), qkv_bias=bias, output_bias=bias, mlp_bias=bool(settings["mlp_bias"]))

    def paddlenlp_computes(self, settings: Settings) -> bool:
        knows_rope = _rope_type(settings) in (None, "linear", "llama3")
        return super().paddlenlp_computes(settings) and knows_rope and not settings["attention_dropout"]

    def read_settings(self, settings: dict[str, Any], path: Path) -> dict[str, Any]:
        """For PaddleNLP's class, with the RoPE scaling in its keys."""
        settings = super().read_settings(settings, path)
        scaling = settings["rope_scaling"]
        if not scaling or not self.paddlenlp_computes(settings):
            return settings
        if _rope_type(settings) == "llama3":
            return settings | {"rope_scaling": {key: scaling[key] for key in _LLAMA3_KEYS}}
        return settings | {
            "rope_scaling": None,
            "rope_scaling_type": "linear",
            "rope_scaling_factor": scaling["factor"],
        }

    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        settings = super().torch_settings(config, tied)
        if getattr(config, "rope_scaling_type", None):
            settings["rope_scaling"] = self.rope_scaling(vars(config))
        return settings

    def rope_scaling(self, settings: Settings) -> dict[str, Any]:
        if settings.get("rope_scaling_type") == "linear":
            return {"rope_type": "linear", "factor": float(settings.get("rope_scaling_factor", 1))}
        return super().rope_scaling(settings)


def _rope_type(settings: Settings) -> str | None:
    return (settings["rope_scaling"] or {}).get("rope_type")


FAMILY = LlamaFamily()
