"""What the families of causal language models have in common. Imports no Paddle."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.models.block import FastPathSpec
from paddle_trainers.models.decoder.gguf_form import GGUFForm, GGUFKeys
from paddle_trainers.models.decoder.options import DecoderOptions
from paddle_trainers.models.family import (
    ACTIVATIONS,
    LM_HEAD_WEIGHT,
    ModelFamily,
    ModelKind,
    SublayerEnds,
    check_choices,
    check_sizes,
    unsupported_feature,
)
from paddle_trainers.models.rope import ORIGINAL_LENGTH, Rope, check_scaling, make_rope
from paddle_trainers.models.weights import NamedArray, StoredWeights, same_values

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel

Settings = Mapping[str, Any]  # the content of a config.json

SLIDING = "sliding_attention"
FULL = "full_attention"
DECODER_ACTIVATIONS = {"silu": "silu", "swish": "silu", **ACTIVATIONS}
_SIZE_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


class DecoderFamily(ModelFamily):
    """A subclass says how it differs from a Llama: in its `defaults`, and by overriding `options`.

    The model is a `DecoderForCausalLM`, whose layers have the names of a Llama's.
    """

    kind = ModelKind.DECODER
    torch_backbone_name = "model"
    backbone_aliases = ("transformer",)
    backbone_parts: tuple[str, ...] = ("embed_tokens", "layers", "norm")
    question_answering_backbone_name = "transformer"  # transformers calls it otherwise in that one class
    # For each class of transformers that puts a head on this family, the name of that head's layer.
    torch_heads: Mapping[str, str] = {"sequence": "score", "tagging": "score", "span": "qa_outputs"}
    gguf: GGUFForm | None = None  # without one, the family is not written as GGUF

    # The keys that the family reads besides the sizes, with the defaults of transformers. An export has these too.
    defaults: Settings = {
        "num_key_value_heads": None,
        "head_dim": None,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "tie_word_embeddings": False,
    }
    # The keys of which the block computes only some values.
    choices: Mapping[str, Collection[object]] = {
        "hidden_act": (None, *DECODER_ACTIVATIONS),
        "partial_rotary_factor": (None, 1),
        "rope_interleaved": (None, False),
        "use_bidirectional_attention": (None, False),
    }

    @property
    def backbone_name(self) -> str:  # type: ignore[override]
        return self.model_type

    @property
    def architecture(self) -> str:
        return f"{self.class_prefix}ForCausalLM"

    # The block

    def options(self, settings: Settings) -> DecoderOptions:
        """From settings as `read_settings` returns them."""
        return DecoderOptions(
            vocab_size=settings["vocab_size"],
            hidden_size=settings["hidden_size"],
            intermediate_size=settings["intermediate_size"],
            num_heads=settings["num_attention_heads"],
            num_kv_heads=settings["num_key_value_heads"],
            head_dim=settings["head_dim"],
            norm_epsilon=settings["rms_norm_eps"],
            windows=self._windows(settings),
            ropes=tuple(self.ropes(settings)),
            activation=DECODER_ACTIVATIONS[settings["hidden_act"] or "silu"],
            attention_dropout=settings["attention_dropout"] or 0.0,
        )

    def slides(self, settings: Settings, layer: int) -> bool:
        """Whether this layer's attention keeps to `sliding_window`."""
        return False

    def _windows(self, settings: Settings) -> tuple[int | None, ...]:
        window = settings.get("sliding_window")
        context_length = self.context_length(settings)
        if not window or (context_length and window >= context_length):
            window = None
        return tuple(window if self.slides(settings, layer) else None for layer in range(settings["num_hidden_layers"]))

    def ropes(self, settings: Settings) -> list[Rope | None]:
        """Of each layer."""
        width = _rotary_width(settings)
        rope = make_rope(settings["rope_theta"], width, settings["rope_scaling"], settings["max_position_embeddings"])
        return [rope] * settings["num_hidden_layers"]

    # The config

    def read_settings(self, settings: dict[str, Any], path: Path) -> dict[str, Any]:
        check_sizes(settings, _SIZE_KEYS, path)
        settings = {**self.defaults, **settings}
        settings |= _read_heads(settings, path)
        settings |= self.read_rope(settings, path)
        settings.pop("rope_parameters", None)
        check_choices(settings, self.choices, path)
        if settings["rope_scaling"]:
            check_scaling(settings["rope_scaling"], _rotary_width(settings), path)
        if settings.get("sliding_window"):
            check_sizes(settings, ["sliding_window"], path)
        _check_layer_types(settings, path)
        return settings

    def read_rope(self, settings: Settings, path: Path) -> dict[str, Any]:
        """In the keys of transformers 4, which has `rope_scaling` beside `rope_theta`. 5 has `rope_parameters`.

        With both, `rope_scaling` was added by hand, as Qwen's model cards advise, and so it decides the scaling.
        """
        parameters = settings.get("rope_parameters") or {}
        both = {**parameters, **(settings["rope_scaling"] or {})}
        found = {key: both[key] for key in ("rope_theta", "partial_rotary_factor") if key in both}
        scaling = {key: value for key, value in (settings["rope_scaling"] or parameters).items() if key not in found}
        scaling.setdefault("rope_type", scaling.get("type", "default"))
        if settings.get(ORIGINAL_LENGTH):
            scaling[ORIGINAL_LENGTH] = settings[ORIGINAL_LENGTH]
        return {**found, "rope_scaling": None if scaling["rope_type"] == "default" else scaling}

    def rope_scaling(self, settings: Settings) -> dict[str, Any]:
        """In the keys of transformers, and empty if there is none."""
        return settings["rope_scaling"] or {}

    def context_length(self, settings: Settings) -> int | None:
        length = super().context_length(settings)
        scaling = settings.get("rope_scaling") or {}
        if length is None or scaling.get("rope_type") not in ("linear", "yarn"):
            return length
        return max(length, int(scaling.get(ORIGINAL_LENGTH, length) * (scaling.get("factor") or 1)))

    def short_context_length(self, settings: Settings) -> int | None:
        scaling = settings.get("rope_scaling") or {}
        return scaling.get(ORIGINAL_LENGTH) if scaling.get("rope_type") == "longrope" else None

    def paddle_config(self, settings: Settings, folder: Path, overrides: Settings) -> PretrainedConfig:
        from paddle_trainers.models.decoder.model import DecoderConfig

        return DecoderConfig(**{**settings, **overrides})

    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        return {
            **{key: getattr(config, key) for key in ("model_type", *_SIZE_KEYS)},
            **{key: getattr(config, key, default) for key, default in self.defaults.items()},
            "tie_word_embeddings": tied,
        }

    # The model

    def model_class(self) -> type[PretrainedModel]:
        from paddle_trainers.models.decoder.model import DecoderForCausalLM

        return DecoderForCausalLM

    def build(self, config: PretrainedConfig) -> PretrainedModel:
        from paddle_trainers.models.decoder.model import DecoderForCausalLM

        return DecoderForCausalLM(config, self.options(vars(config)))

    def fast_path(self, config: PretrainedConfig | None = None) -> FastPathSpec | None:
        from paddle_trainers.models.decoder.description import FAST_PATH

        return FAST_PATH

    def sublayer_ends(self, backbone: Layer) -> list[tuple[SublayerEnds, SublayerEnds]]:
        def ends(input_norm: Layer | None, sublayer: Layer) -> SublayerEnds:
            return SublayerEnds(sublayer if input_norm is None else input_norm, sublayer)

        return [
            (ends(layer.input_layernorm, layer.self_attn), ends(layer.post_attention_layernorm, layer.mlp))
            for layer in backbone.layers
        ]

    # GGUF

    @property
    def gguf_form(self) -> GGUFForm | None:
        """It is not inherited, since a subclass computes something else."""
        return vars(type(self)).get("gguf")

    def gguf_keys(self, settings: Settings) -> GGUFKeys:
        """Its keys beyond the sizes, the windows and RoPE. Refuses a value that llama.cpp has no key for."""
        return {}

    # The weights

    def read_weights(self, stored: StoredWeights, config: PretrainedConfig) -> Iterator[NamedArray]:
        """Where the config ties the head to the embedding, the files may hold either, or both, or two that differ."""
        embedding_name = f"{self.backbone_name}.embed_tokens.weight"
        stored_names = {self.paddle_name(name, from_torch=stored.from_torch): name for name in stored.names()}
        if not config.tie_word_embeddings or LM_HEAD_WEIGHT not in stored_names:
            return super().read_weights(stored, config)
        if embedding_name not in stored_names:
            arrays = super().read_weights(stored, config)
            return ((embedding_name if name == LM_HEAD_WEIGHT else name, array) for name, array in arrays)

        head, embedding = stored.pick(stored_names[LM_HEAD_WEIGHT], stored_names[embedding_name])
        if not (same_values(head, embedding) or same_values(head.T, embedding)):
            notice(f"{stored.folder} holds a head that differs from the embedding. It is kept, and not tied to that.")
            config.tie_word_embeddings = False
        return super().read_weights(stored, config)

    def torch_backbone_in(self, architecture: str) -> str:
        if architecture.endswith("ForQuestionAnswering"):
            return self.question_answering_backbone_name
        return super().torch_backbone_in(architecture)

    def torch_head_layers(self, head_kind: str) -> list[str] | None:
        of_its_own_kind = head_kind in ("span", "tagging", "multiple_choice")
        name = self.torch_heads.get(head_kind if of_its_own_kind else "sequence")
        return None if name is None else [name]


def layer_type_slides(settings: Settings, layer: int, *, otherwise: bool) -> bool:
    """What the config's `layer_types` say of this layer, if it has them."""
    layer_types = settings.get("layer_types")
    return layer_types[layer] == SLIDING if layer_types else otherwise


def _rotary_width(settings: Settings) -> int:
    return int(settings["head_dim"] * (settings.get("partial_rotary_factor") or 1))


def _read_heads(settings: Settings, path: Path) -> dict[str, int]:
    num_heads = settings["num_attention_heads"]
    num_kv_heads = settings["num_key_value_heads"] or num_heads
    head_dim = settings["head_dim"] or settings["hidden_size"] / num_heads
    if head_dim % 2 or num_heads % num_kv_heads:
        raise UserError(f"{path}: hidden_size and the head counts do not divide into heads of even size. Correct them.")
    return {"num_key_value_heads": num_kv_heads, "head_dim": int(head_dim)}


def _check_layer_types(settings: Settings, path: Path) -> None:
    layer_types = settings.get("layer_types")
    if not layer_types:
        return
    if len(layer_types) < settings["num_hidden_layers"]:
        raise UserError(f"{path}: layer_types must have an entry for each of the num_hidden_layers. Correct the file.")
    others = [kind for kind in layer_types if kind not in (SLIDING, FULL)]
    if others:
        raise unsupported_feature(path, f"layers of type {others[0]!r}")
