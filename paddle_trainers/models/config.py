"""A model's config.json, from transformers 4 or 5 or from PaddleNLP, in the keys that PaddleNLP reads. No Paddle."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_trainers.config.quantization import Quantization
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import family_of
from paddle_trainers.storage import read_json_object

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig

# How a model was once run or stored, which says nothing about what it computes.
_RUN_KEYS = (
    "dtype",
    "torch_dtype",
    "quantization_config",
    "auto_map",
    "transformers_version",
    "_name_or_path",
    "pretraining_tp",
    "use_flash_attention",
    "use_fused_rms_norm",
    "use_fused_rope",
    "use_fused_linear_cross_entropy",
    "recompute",
    "tensor_parallel_degree",
    "tensor_parallel_rank",
    "pipeline_parallel_degree",
    "sequence_parallel",
)


def read_model_config(folder: Path, changes: Mapping[str, object] | None = None) -> dict[str, Any]:
    """The folder's settings with any `changes`, as its family has checked and translated them."""
    path = folder / "config.json"
    if not path.exists():
        raise UserError(f"{folder} has no config.json, so it is not a model. Name a model folder or a hub name.")
    settings = {**read_json_object(path), **(changes or {})}
    if not isinstance(settings.get("model_type"), str):
        raise UserError(f'{path} has no model_type. Add it, such as "model_type": "llama".')
    Quantization.of_model(settings, path)
    settings = family_of(settings).read_settings(settings, path)
    return {key: value for key, value in settings.items() if key not in _RUN_KEYS}


def stored_quantization(folder: Path) -> Quantization | None:
    """How the folder's own weights are quantized, if they are."""
    path = folder / "config.json"
    return Quantization.of_model(read_json_object(path), path)


def declared_dtype(folder: Path) -> str:
    """The type that the config says its weights have, for when the files are not at hand."""
    settings = read_json_object(folder / "config.json")
    return str(settings.get("dtype") or settings.get("torch_dtype") or "float32")


def context_length(settings: Mapping[str, Any]) -> int | None:
    """The most positions that the model's tables cover; None if there is no limit."""
    return family_of(settings).context_length(settings)


def longest_input(settings: Mapping[str, Any]) -> int | None:
    """The most tokens that a row may have, which is fewer where positions do not start at 0."""
    family = family_of(settings)
    length = family.context_length(settings)
    return None if length is None else length - family.first_position(settings)


def decoder_start_id(config: PretrainedConfig) -> int:
    """The token that an encoder-decoder's text follows."""
    start_id = family_of(config).decoder_start_id(config)
    if start_id is None:
        raise UserError("The model's config does not say how a text starts. Set decoder_start_token_id in it.")
    return int(start_id)
