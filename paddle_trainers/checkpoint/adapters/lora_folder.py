"""Reads a folder of LoRA weights in PaddleNLP's format, which is the one that we write, or in peft's.

Imports no Paddle.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paddle_trainers.adapters.sites import lora_weight_name
from paddle_trainers.checkpoint.adapters.saved import SavedAdapters, SavedHead, SavedModule
from paddle_trainers.config.adapter_types import LoraConfig
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.family import ModelFamily
from paddle_trainers.models.head_spec import heads_in
from paddle_trainers.models.weights import NamedArray, read_weights, weight_files
from paddle_trainers.storage import read_json_object

if TYPE_CHECKING:
    from paddle.nn import Layer

FORMAT_VERSION = 2  # of CONFIG_FILE and WEIGHTS_FILE; a config that names none has version 1
CONFIG_FILE = "lora_config.json"
WEIGHTS_FILE = "peft_model.safetensors"
PEFT_CONFIG_FILE = "adapter_config.json"
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
# How the names of peft's tensors end, and ours for them. Its A and B are the transposes of ours.
PEFT_ENDINGS = {
    "lora_A.weight": "lora_A",
    "lora_B.weight": "lora_B",
    "lora_embedding_A": "lora_A",
    "lora_embedding_B": "lora_B",
    "lora_magnitude_vector": "lora_magnitude",
    "lora_magnitude_vector.weight": "lora_magnitude",
    "token_adapter.trainable_tokens_delta": "token_rows",
}

# Keys, of either library, that turn on a variant of LoRA which computes something else.
_VARIANT_KEYS = (
    "pissa",
    "lora_use_mixer",
    "do_qat",
    "loraga",
    "trainable_bias",
    "layer_replication",
    "lora_bias",
    "alora_invocation_tokens",
    "target_parameters",
)
# So does any key that begins with use_ or ends with _config, which is how peft names a new variant, but for these.
_HARMLESS_KEYS = ("use_dora", "use_rslora", "use_quick_lora", "eva_config", "megatron_config")
_PLAIN_VALUES = {"peft_type": "LORA", "bias": "none"}
# The values of init_lora_weights that leave the base weights as they are. The folder does not hold changed ones.
_SAFE_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def _config_path(folder: Path) -> Path:
    return folder / (CONFIG_FILE if (folder / CONFIG_FILE).exists() else PEFT_CONFIG_FILE)


def is_lora_folder(folder: Path) -> bool:
    return _config_path(folder).exists()


def is_from_peft(folder: Path) -> bool:
    return not (folder / CONFIG_FILE).exists()


def read_settings(folder: Path) -> dict[str, Any]:
    """The content of the folder's config file."""
    return versioned_settings(_config_path(folder), FORMAT_VERSION)


def versioned_settings(path: Path, newest_version: int) -> dict[str, Any]:
    settings = read_json_object(path)
    version = settings.get("format_version", 1)
    if version not in range(1, newest_version + 1):
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {newest_version}. "
            "Upgrade paddle-trainers."
        )
    return settings


def base_of(folder: Path) -> str:
    """The model that the adapter was trained on."""
    return named_base(_config_path(folder), read_settings(folder))


def named_base(path: Path, settings: Mapping[str, Any]) -> str:
    """The whole model that the config file at `path` names."""
    base = settings.get("base_model_name_or_path")
    if not isinstance(base, str) or not base or is_lora_folder(Path(base)) or (Path(base) / path.name).exists():
        raise UserError(f"{path} names no base model. Set base_model_name_or_path in it.")
    return base


def _refuse_variants(path: Path, settings: Mapping[str, Any]) -> None:
    init = settings.get("init_lora_weights", True)
    if str(init).lower() not in _SAFE_INITS:
        raise UserError(
            f"{path} sets init_lora_weights to {init!r}, which may have changed the base weights, and the folder does "
            "not hold those. Merge it with peft, or save it there with path_initial_model_for_weight_conversion."
        )
    switches = [key for key in settings if key.startswith("use_") or key.endswith("_config")]
    unsupported = [key for key in (*_VARIANT_KEYS, *switches) if settings.get(key) and key not in _HARMLESS_KEYS]
    unsupported += [key for key, plain in _PLAIN_VALUES.items() if settings.get(key, plain) != plain]
    if unsupported:
        raise UserError(
            f"{path} sets {unsupported[0]}, a variant of LoRA that is not supported. Merge it where it was made."
        )


def parse_config(folder: Path, settings: Mapping[str, Any], layers: Mapping[str, str]) -> LoraConfig:
    """`layers` has the path of each layer with LoRA, and the name by which the folder's patterns know it."""
    path = _config_path(folder)
    _refuse_variants(path, settings)
    try:
        return LoraConfig(
            rank=int(settings["r"]),
            alpha=float(settings["lora_alpha"]),
            dropout=float(settings.get("lora_dropout", 0)),
            rslora=bool(settings.get("rslora") or settings.get("use_rslora")),
            plus_scale=float(settings.get("lora_plus_scale", 1)),
            target_modules=tuple(layers),
            use_dora=bool(settings.get("use_dora")),
            rank_pattern=_by_layer(settings.get("rank_pattern") or {}, layers),
            alpha_pattern=_by_layer(settings.get("alpha_pattern") or {}, layers),
        )
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise UserError(
            f"{path} needs numbers for r and lora_alpha, and in their patterns ({error}). Restore it from its source."
        ) from error


def _by_layer(patterns: Mapping[str, Any], layers: Mapping[str, str]) -> dict[str, Any]:
    """With one pattern for each layer that any matches. The first match holds."""
    values: dict[str, Any] = {}
    for pattern, value in patterns.items():
        for path, name in layers.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                values.setdefault(re.escape(path), value)
    return values


def layer_names(folder: Path, model: Layer, arrays: Iterable[str]) -> dict[str, str]:
    """The `layers` of `parse_config`, from the names of the folder's arrays."""
    paths = [name.removesuffix(".lora_A") for name in arrays if name.endswith(".lora_A")]
    if is_from_peft(folder):
        return {path: family_of_model(model).torch_name(path) for path in paths}
    return {path: path for path in paths}


def read_arrays(folder: Path, model: Layer, *, mapped: bool = False) -> dict[str, np.ndarray]:
    """By their paths in the model. A head's matrix is [width, tokens]."""
    _refuse_variants(_config_path(folder), read_settings(folder))
    if not is_from_peft(folder):
        return dict(read_weights(weight_files(folder, (WEIGHTS_FILE, "lora_model_state.pdparams")), mapped=mapped))
    family = family_of_model(model)
    stored = read_weights(weight_files(folder, (PEFT_WEIGHTS_FILE,)), mapped=mapped)
    return dict(
        _from_peft(family, name.removeprefix(PEFT_PREFIX), array)
        for name, array in stored
        if ".original_module." not in name  # a layer as it was before modules_to_save took its place
    )


def _from_peft(family: ModelFamily, peft_name: str, array: np.ndarray) -> NamedArray:
    for ending, own_ending in PEFT_ENDINGS.items():
        if peft_name.endswith(f".{ending}"):
            path = family.paddle_name(peft_name.removesuffix(f".{ending}"))
            return f"{path}.{own_ending}", array if own_ending == "token_rows" else array.T
    name = family.paddle_name(re.sub(r"\.(token_adapter|base_layer|modules_to_save)(?=\.)", "", peft_name))
    return name, array.T if family.is_transposed(name, array.ndim) else array


def read_as_named_adapter(folder: Path, model: Layer) -> SavedAdapters:
    """The folder as one adapter, `lora`, with the head that was trained beside it."""
    settings = read_settings(folder)
    arrays = read_arrays(folder, model)
    prefix = f"{model.base_model_prefix}."
    by_path = {name.removeprefix(prefix): array for name, array in arrays.items() if not name.startswith("heads.")}
    for name in by_path:
        if ".lora_" not in name or name.startswith(("lm_head.", "embed_tokens.")):
            raise UserError(f"{folder} holds {name}, which a named adapter cannot. Use load_model or lora_path.")
    layers = {path.removeprefix(prefix): name for path, name in layer_names(folder, model, arrays).items()}
    by_name = {lora_weight_name(path): array for path, array in by_path.items()}
    module = SavedModule(parse_config(folder, settings, layers), by_name.items)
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
