"""Reads a folder of LoRA weights in PaddleNLP's format, which is the one that we write, or in peft's.

Imports no Paddle.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paddle_trainers.adapters.sites import lora_weight_name
from paddle_trainers.checkpoint.adapters.saved import SavedAdapters, SavedHead, SavedModule
from paddle_trainers.config.adapter_types import LoraConfig
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.head_spec import heads_in
from paddle_trainers.models.weights import read_weights, weight_files
from paddle_trainers.storage import read_json_object

if TYPE_CHECKING:
    from paddle.nn import Layer

CONFIG_FILE = "lora_config.json"
WEIGHTS_FILE = "peft_model.safetensors"
PEFT_CONFIG_FILE = "adapter_config.json"
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."

# Keys, of either library, that turn on a variant of LoRA which computes something else.
_VARIANT_KEYS = (
    "pissa",
    "use_mora",
    "lora_use_mixer",
    "do_qat",
    "loraga",
    "trainable_modules",
    "trainable_bias",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "lora_bias",
    "alora_invocation_tokens",
    "use_qalora",
    "target_parameters",
    "trainable_token_indices",
)
_PLAIN_VALUES = {"peft_type": "LORA", "bias": "none"}
# These also change the base weights, which the folder does not hold.
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


def _config_path(folder: Path) -> Path:
    return folder / (CONFIG_FILE if (folder / CONFIG_FILE).exists() else PEFT_CONFIG_FILE)


def is_lora_folder(folder: Path) -> bool:
    return _config_path(folder).exists()


def read_settings(folder: Path) -> dict[str, Any]:
    """The content of the folder's config file."""
    return read_json_object(_config_path(folder))


def base_of(folder: Path) -> str:
    """The model that the adapter was trained on."""
    base = read_settings(folder).get("base_model_name_or_path")
    if not isinstance(base, str) or not base or (Path(base).is_dir() and is_lora_folder(Path(base))):
        raise UserError(f"{_config_path(folder)} names no base model. Set base_model_name_or_path in it.")
    return base


def parse_config(folder: Path, settings: Mapping[str, Any]) -> LoraConfig:
    """Without the targets, which the weights' names give."""
    path = _config_path(folder)
    unsupported = [key for key in _VARIANT_KEYS if settings.get(key)]
    unsupported += [key for key, plain in _PLAIN_VALUES.items() if settings.get(key, plain) != plain]
    if str(settings.get("init_lora_weights")).startswith(_INITS_THAT_CHANGE_THE_BASE):
        unsupported.append("init_lora_weights")
    if unsupported:
        raise UserError(
            f"{path} sets {unsupported[0]}, and only plain LoRA is supported. Merge it with the tool that made it."
        )
    try:
        return LoraConfig(
            rank=int(settings["r"]),
            alpha=float(settings["lora_alpha"]),
            dropout=float(settings.get("lora_dropout", 0)),
            rslora=bool(settings.get("rslora") or settings.get("use_rslora")),
            plus_scale=float(settings.get("lora_plus_scale", 1)),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} needs numbers for r and lora_alpha ({error}). Restore it from its source.") from error


def read_arrays(folder: Path, model: Layer) -> dict[str, np.ndarray]:
    """By their paths in the model."""
    if (folder / CONFIG_FILE).exists():
        return dict(read_weights(weight_files(folder, (WEIGHTS_FILE, "lora_model_state.pdparams"))))
    family = family_of_model(model)
    arrays = {}
    for name, array in read_weights(weight_files(folder, (PEFT_WEIGHTS_FILE,))):
        torch_name = name.removeprefix(PEFT_PREFIX).removesuffix(".weight")
        arrays[family.paddle_name(torch_name)] = array.T
    return arrays


def targets_in(names: Iterable[str]) -> tuple[str, ...]:
    """The paths of the layers that have a LoRA matrix among these names."""
    return tuple(name.removesuffix(".lora_A") for name in names if name.endswith(".lora_A"))


def read_as_named_adapter(folder: Path, model: Layer) -> SavedAdapters:
    """The folder as one adapter, `lora`, with the head that was trained beside it."""
    settings = read_settings(folder)
    config = parse_config(folder, settings)
    arrays = read_arrays(folder, model)

    prefix = f"{model.base_model_prefix}."
    by_path = {name.removeprefix(prefix): array for name, array in arrays.items() if not name.startswith("heads.")}
    by_name = {lora_weight_name(path): array for path, array in by_path.items()}
    module = SavedModule(replace(config, target_modules=targets_in(by_path)), by_name.items)
    saved = SavedAdapters(
        folder,
        base_name=settings.get("base_model_name_or_path"),
        backbone={"digest": settings.get("base_digest")},
        modules={"lora": module},
        active="lora",
    )
    if settings.get("task_head"):
        specs, active = heads_in({**model.config.to_dict(), "task_head": settings["task_head"]}, folder)
        prefix = f"heads.{active}."
        head_arrays = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
        saved.heads["lora"] = SavedHead(specs[active], head_arrays.items)
    return saved
