"""Llama 1 to 3, and the models that are stored as one, such as SmolLM2."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_trainers.errors import UserError
from paddle_trainers.models.decoder_family import DecoderFamily

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel

# The kinds of RoPE scaling that PaddleNLP's Llama computes, and the keys that each needs.
_ROPE_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class LlamaFamily(DecoderFamily):
    model_type = "llama"
    class_prefix = "Llama"
    backbone_name = "llama"

    def read_rope_scaling(self, rope_type: str, rope: Mapping[str, Any], path: Path) -> dict[str, Any]:
        if rope_type not in _ROPE_KEYS:
            return super().read_rope_scaling(rope_type, rope, path)
        for key in _ROPE_KEYS[rope_type]:
            if key not in rope:
                raise UserError(
                    f"{path}: RoPE scaling of type {rope_type!r} needs {key}. Restore the file from its source."
                )
        if rope_type == "linear":
            return {"rope_scaling_type": rope_type, "rope_scaling_factor": rope["factor"]}
        values = {key: rope[key] for key in _ROPE_KEYS[rope_type]}
        return {"rope_scaling": {"rope_type": rope_type, **values}}

    def torch_rope_scaling(self, config: PretrainedConfig) -> dict[str, Any] | None:
        if getattr(config, "rope_scaling", None):
            return config.rope_scaling
        if config.rope_scaling_type:
            return {"rope_type": "linear", "factor": float(config.rope_scaling_factor)}
        return None

    def model_class(self) -> type[PretrainedModel]:
        from paddlenlp.transformers import LlamaForCausalLM

        return LlamaForCausalLM

    def build(self, config: PretrainedConfig) -> PretrainedModel:
        from paddle_trainers.models.patches import build_with_one_rotary_table

        return build_with_one_rotary_table(self.model_class(), config)


FAMILY = LlamaFamily()
