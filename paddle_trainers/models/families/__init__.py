"""The model families, one a file. To add one, write a file here that sets `FAMILY`; nothing else lists them.

Imports no Paddle.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from paddle_trainers.models.families.fallback import FallbackFamily
from paddle_trainers.models.family import ModelFamily, ModelKind

if TYPE_CHECKING:
    from paddle.nn import Layer
    from paddlenlp.transformers import PretrainedConfig


@cache
def supported_families() -> Mapping[str, ModelFamily]:
    """By model_type."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "fallback"]
    families = [import_module(f"{__name__}.{name}").FAMILY for name in names]
    return {family.model_type: family for family in families}


def model_types(*kinds: ModelKind) -> list[str]:
    """The supported types of these kinds, or of all, for a message that says what to choose."""
    families = supported_families().values()
    return [family.model_type for kind in kinds or ModelKind for family in families if family.kind is kind]


def family_of(config: Mapping[str, Any] | PretrainedConfig | None) -> ModelFamily:
    """For the content of a config.json, or a model's config. Any type without a family gets the fallback."""
    if isinstance(config, Mapping):
        model_type = config.get("model_type")
        is_encoder_decoder = config.get("is_encoder_decoder")
    else:
        model_type = getattr(config, "model_type", None)
        is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
    families = supported_families()
    if isinstance(model_type, str) and model_type in families:
        return families[model_type]
    kind = ModelKind.ENCODER_DECODER if is_encoder_decoder else ModelKind.DECODER
    return FallbackFamily(str(model_type), kind, families.values())


def family_of_model(model: Layer) -> ModelFamily:
    """A model of the user's own, which may have no config, gets the fallback."""
    return family_of(getattr(model, "config", None))
