"""Every model type that has no family. A causal model that PaddleNLP defines and has saved still loads and trains."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_trainers.errors import UserError
from paddle_trainers.models.family import ModelFamily, ModelKind, SublayerEnds
from paddle_trainers.models.weights import StoredWeights

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel

# Encoders that people often try, and which would otherwise be taken for causal models.
_KNOWN_ENCODERS = ("albert", "deberta", "deberta-v2", "distilbert", "electra", "ernie", "modernbert", "mpnet")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


class FallbackFamily(ModelFamily):
    is_supported = False
    torch_backbone_name = "model"

    def __init__(self, model_type: str, kind: ModelKind, supported: Collection[ModelFamily]) -> None:
        self.model_type = model_type
        self.kind = kind
        self.class_prefix = model_type
        self.backbone_name = model_type
        self._supported = supported

    def _supported_types(self, kind: ModelKind) -> str:
        return ", ".join(family.model_type for family in self._supported if family.kind is kind)

    def read_settings(self, settings: dict[str, Any], path: Path) -> dict[str, Any]:
        """Refuses experts and vision towers by the config alone, before their weights are downloaded."""
        is_from_transformers = "transformers_version" in settings and not _holds_paddle_weights(path.parent)
        if is_from_transformers and "vision_config" in settings:
            raise UserError(
                f"{path} is of a {self.model_type!r} model, which has a vision tower. {self._without_vision(settings)}"
            )
        if is_from_transformers and any(settings.get(key) for key in _EXPERT_COUNTS):
            raise UserError(
                f"{path} is of a {self.model_type!r} model, a mixture of experts. Choose a dense model, of type "
                f"{self._supported_types(ModelKind.DECODER)}."
            )
        return settings

    def _without_vision(self, settings: Mapping[str, Any]) -> str:
        text_type = (settings.get("text_config") or {}).get("model_type")
        for family in self._supported:
            if family.is_decoder and family.model_type == text_type:
                return (
                    f"Its text model can be trained once it is saved alone. With transformers, load it as `model`, "
                    f"make `text = {family.architecture}(model.config.text_config)`, set `text.model = "
                    "model.model.language_model` and `text.lm_head = model.lm_head`, and call `save_pretrained` of "
                    "`text` and of the tokenizer."
                )
        return f"Choose a text-only model, of type {self._supported_types(ModelKind.DECODER)}."

    def paddle_config(
        self, settings: Mapping[str, Any], folder: Path, overrides: Mapping[str, Any]
    ) -> PretrainedConfig:
        return self.model_class().config_class(**{**settings, **overrides})

    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        raise self._not_exportable()

    def check_loadable(self, folder: Path, *, with_heads: bool, pretrained: bool) -> None:
        encoders = self._supported_types(ModelKind.ENCODER)
        decoders = self._supported_types(ModelKind.DECODER)
        if self.model_type in _KNOWN_ENCODERS:
            raise UserError(f"Encoders of type {self.model_type!r} are not read. Choose one of type {encoders}.")
        if with_heads:
            raise UserError(
                f"{folder} holds a {self.model_type!r} model with a task's head. "
                f"Those are read for {encoders}, {decoders}."
            )
        if pretrained and StoredWeights.find(folder).from_torch:
            raise UserError(
                f"{folder} holds Hugging Face weights of a {self.model_type!r} model. Those are read for {decoders}; "
                "any other architecture needs a folder saved by PaddleNLP."
            )
        self.model_class()  # which refuses a type that PaddleNLP does not define

    def check_exportable(self, settings: Mapping[str, Any]) -> None:
        raise self._not_exportable()

    def _not_exportable(self) -> UserError:
        return UserError(
            f"A {self.model_type!r} model cannot be exported; those of type {self._supported_types(self.kind)} can. "
            "Load the run with PaddleNLP instead."
        )

    def model_class(self) -> type[PretrainedModel]:
        from paddlenlp import transformers
        from paddlenlp.transformers.auto.modeling import MAPPING_NAMES

        for prefix, model_type in MAPPING_NAMES.items():
            if model_type == self.model_type and hasattr(transformers, f"{prefix}ForCausalLM"):
                return getattr(transformers, f"{prefix}ForCausalLM")
        raise UserError(
            f"The model is a {self.model_type!r} model, for which PaddleNLP has no ForCausalLM class. "
            f"Choose a model of one of these types: {self._supported_types(ModelKind.DECODER)}."
        )

    def sublayer_ends(self, backbone: Layer) -> list[tuple[SublayerEnds, SublayerEnds]]:
        known = ", ".join(self._supported_types(kind) for kind in ModelKind)
        raise UserError(f"A {type(backbone).__name__} takes no adapters. Load a model of type {known}.")

    def paddle_name(self, stored_name: str, *, from_torch: bool = True) -> str:
        """PaddleNLP's files have the model's own names."""
        return super().paddle_name(stored_name) if from_torch else stored_name


def _holds_paddle_weights(folder: Path) -> bool:
    try:
        return not StoredWeights.find(folder).from_torch
    except UserError:  # it holds none yet
        return False
