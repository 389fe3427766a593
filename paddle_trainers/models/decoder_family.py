"""What the causal models that are laid out as Llama have in common. Imports no Paddle."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paddle_trainers.errors import UserError
from paddle_trainers.models.family import (
    ModelFamily,
    ModelKind,
    SublayerEnds,
    check_choices,
    check_sizes,
    unsupported_feature,
)
from paddle_trainers.models.weights import NamedArray

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddlenlp.transformers import PretrainedConfig

_SIZE_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_EXPORTED_KEYS = (
    "model_type",
    *_SIZE_KEYS,
    "num_key_value_heads",
    "max_position_embeddings",
    "rms_norm_eps",
    "initializer_range",
)


class DecoderFamily(ModelFamily):
    """Layers of attention with RoPE and a gated feed-forward, each after an RMSNorm."""

    kind = ModelKind.DECODER
    torch_backbone_name = "model"
    backbone_aliases = ("transformer",)
    backbone_parts = ("embed_tokens", "layers", "norm")
    question_answering_backbone_name = "transformer"  # transformers calls it otherwise in that one class

    # The keys of which the model computes only some values.
    choices: Mapping[str, Collection[object]] = {
        "hidden_act": (None, "silu"),
        "attention_bias": (None, False),
        "mlp_bias": (None, False),
        "rope_interleaved": (None, False),
        "attention_dropout": (None, 0),
    }
    slides_by_default = False  # whether sliding_window holds where there is no use_sliding_window
    fixed_torch_settings: Mapping[str, object] = {}  # left out, these would take other defaults in transformers

    def read_settings(self, settings: dict[str, Any], path: Path) -> dict[str, Any]:
        check_sizes(settings, _SIZE_KEYS, path)
        self.check_heads(settings, path)
        check_choices(settings, self.choices, path)
        self.check_window(settings, path)
        return self._with_paddle_rope(settings, path)

    def check_heads(self, settings: Mapping[str, Any], path: Path) -> None:
        num_heads = settings["num_attention_heads"]
        head_dim = settings["hidden_size"] / num_heads
        if settings.get("head_dim") not in (None, head_dim):
            raise unsupported_feature(path, f"head_dim={settings['head_dim']} (not hidden_size / num_attention_heads)")
        if head_dim % 2 or num_heads % (settings.get("num_key_value_heads") or 1):
            raise UserError(
                f"{path}: hidden_size and the head counts do not divide into heads of even size. Correct them."
            )

    def check_window(self, settings: Mapping[str, Any], path: Path) -> None:
        window = settings.get("sliding_window")
        slides = settings.get("use_sliding_window", self.slides_by_default)
        if slides and window and window < settings.get("max_position_embeddings", 2048):
            raise unsupported_feature(path, f"sliding_window={window}")

    def _with_paddle_rope(self, settings: Mapping[str, Any], path: Path) -> dict[str, Any]:
        """transformers 4 has `rope_scaling` beside `rope_theta`, and transformers 5 has both in `rope_parameters`."""
        settings = dict(settings)
        rope = dict(settings.pop("rope_scaling", None) or {})
        rope.update(settings.pop("rope_parameters", None) or {})
        if "rope_theta" in rope:
            settings["rope_theta"] = rope["rope_theta"]
        if rope.get("partial_rotary_factor", settings.get("partial_rotary_factor")) not in (None, 1):
            raise unsupported_feature(path, "partial_rotary_factor")
        rope_type = rope.get("rope_type", rope.get("type", "default"))
        if rope_type != "default":
            settings.update(self.read_rope_scaling(rope_type, rope, path))
        return settings

    def read_rope_scaling(self, rope_type: str, rope: Mapping[str, Any], path: Path) -> dict[str, Any]:
        """PaddleNLP's keys for this scaling."""
        raise unsupported_feature(path, f"RoPE scaling of type {rope_type!r}")

    def torch_rope_scaling(self, config: PretrainedConfig) -> dict[str, Any] | None:
        return None

    def paddle_config(
        self, settings: Mapping[str, Any], folder: Path, overrides: Mapping[str, Any]
    ) -> PretrainedConfig:
        unfused = {"fuse_attention_qkv": False, "fuse_attention_ffn": False}
        return self.model_class().config_class(**{**settings, **unfused, **overrides})

    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        return {
            **{key: getattr(config, key) for key in _EXPORTED_KEYS},
            **self.fixed_torch_settings,
            "rope_theta": float(config.rope_theta),
            "rope_scaling": self.torch_rope_scaling(config),
            "hidden_act": "silu",
            "tie_word_embeddings": tied,
        }

    def check_exportable(self, settings: Mapping[str, Any]) -> None:
        features = [key for key in ("alibi", "use_long_sequence_strategies") if settings.get(key)]
        if settings.get("rope_scaling_type") not in (None, "linear"):
            features.append("rope_scaling_type")
        if features:
            raise UserError(
                f"The model has {features[0]}={settings[features[0]]!r}, which transformers cannot express. "
                "Load the run with PaddleNLP instead."
            )

    def sublayer_ends(self, backbone: Layer) -> list[tuple[SublayerEnds, SublayerEnds]]:
        return [
            (
                SublayerEnds(layer.input_layernorm, layer.self_attn),
                SublayerEnds(layer.post_attention_layernorm, layer.mlp),
            )
            for layer in backbone.layers
        ]

    def torch_backbone_in(self, architecture: str) -> str:
        if architecture.endswith("ForQuestionAnswering"):
            return self.question_answering_backbone_name
        return super().torch_backbone_in(architecture)

    def split_weight(self, name: str, array: np.ndarray, config: PretrainedConfig) -> Iterator[NamedArray]:
        """Undoes PaddleNLP's fuse_attention_ffn and fuse_attention_qkv."""
        if ".gate_up_fused_proj." in name:
            gate, up = np.split(array, 2, axis=-1)
            yield name.replace("gate_up_fused", "gate"), gate
            yield name.replace("gate_up_fused", "up"), up
        elif ".qkv_proj." in name:
            # The columns are each group's query heads, then its key head, then its value head.
            head_dim = config.hidden_size // config.num_attention_heads
            leading_shape = array.shape[:-1]
            groups = array.reshape(*leading_shape, config.num_key_value_heads, -1)
            parts = np.split(groups, [-2 * head_dim, -head_dim], axis=-1)
            for letter, columns in zip("qkv", parts, strict=True):
                yield name.replace("qkv", letter), columns.reshape(*leading_shape, -1)
        else:
            yield name, array

    def torch_head_layers(self, head_kind: str) -> list[str] | None:
        if head_kind == "multiple_choice":
            return None
        return ["qa_outputs"] if head_kind == "span" else ["score"]
