"""Phi-3, Phi-4 and Phi-4-mini: a Llama with joined weights, and perhaps LongRoPE on a part of each head."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_trainers.models.decoder.family import DecoderFamily, Settings
from paddle_trainers.models.decoder.gguf_form import GGUFForm
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.rope import ORIGINAL_LENGTH

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig


class Phi3Family(DecoderFamily):
    model_type = "phi3"
    class_prefix = "Phi3"
    gguf = GGUFForm("phi3", rope_scalings=("longrope",), has_own_head_dim=False)
    torch_heads = {"sequence": "score", "tagging": "score"}
    defaults = {
        **DecoderFamily.defaults,
        "max_position_embeddings": 4096,
        ORIGINAL_LENGTH: 4096,
        "partial_rotary_factor": 1.0,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "resid_pdrop": 0.0,
    }
    choices = {key: values for key, values in DecoderFamily.choices.items() if key != "partial_rotary_factor"}

    def options(self, settings: Settings) -> DecoderOptions:
        options = super().options(settings)
        return replace(options, joined_qkv=True, gate="joined", residual_dropout=settings["resid_pdrop"])

    def slides(self, settings: Settings, layer: int) -> bool:
        return True

    def read_rope(self, settings: Settings, path: Path) -> dict[str, Any]:
        found = super().read_rope(settings, path)
        scaling = found["rope_scaling"]
        if scaling and scaling["rope_type"] in ("su", "yarn"):  # the first releases' names for it
            scaling["rope_type"] = "longrope"
        return found

    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        """transformers 4 wants `rope_scaling` as the released models have it: a `type` and the two lists."""
        settings = super().torch_settings(config, tied)
        scaling = settings["rope_scaling"]
        if scaling:
            factors = {key: value for key, value in scaling.items() if key not in ("rope_type", ORIGINAL_LENGTH)}
            settings["rope_scaling"] = {**factors, "type": scaling["rope_type"]}
        return settings


FAMILY = Phi3Family()
