"""What a folder says about its model, also where it holds only adapters for another. Imports no Paddle."""

import os
from pathlib import Path
from typing import Any

from paddle_trainers.checkpoint.adapters import prefix_folder
from paddle_trainers.checkpoint.adapters.index import INDEX_FILE, base_of_adapters, is_adapter_folder, read_saved
from paddle_trainers.checkpoint.adapters.lora_folder import (
    CONFIG_FILE,
    PEFT_CONFIG_FILE,
    base_of,
    is_lora_folder,
    read_settings,
)
from paddle_trainers.config.quantization import Quantization
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import read_model_config
from paddle_trainers.models.head_spec import describe_heads
from paddle_trainers.models.hub import at_revision, is_hub_name, is_local, model_folder, split_revision
from paddle_trainers.storage import read_json_object


def base_model_of(folder: Path) -> str | None:
    """The model that a folder of adapters, LoRA weights or a prefix adds to, at the revision that it names, if any."""
    if is_adapter_folder(folder):
        index = folder / INDEX_FILE
        return at_revision(
            base_of_adapters(folder), read_json_object(index).get("revision") if index.exists() else None
        )
    if is_lora_folder(folder):
        return at_revision(base_of(folder), read_settings(folder).get("revision"))
    if prefix_folder.is_prefix_folder(folder):
        return prefix_folder.base_of_prefix(folder)
    return None


def find_model(name_or_path: str | os.PathLike[str], *, weights: bool = False) -> tuple[Path, str | None]:
    """The model's folder, and `base_model_of` that. A revision after a local folder of adapters is its base's."""
    folder = model_folder(name_or_path, weights=weights)
    base_name = base_model_of(folder)
    _, revision = split_revision(name_or_path)
    if base_name is not None and not (is_local(base_name) or is_hub_name(base_name)):
        raise UserError(
            f"{folder} holds an adapter for the model folder {base_name!r}, which does not exist. Set "
            f"base_model_name_or_path in its {_config_name(folder)} to where that model is now."
        )
    if revision is None or not is_local(name_or_path):
        return folder, base_name
    if base_name is None:
        raise UserError(f"The revision {revision!r} is for a model on the Hub, and {folder} is a folder. Remove it.")
    return folder, at_revision(base_name, revision)


def _config_name(folder: Path) -> str:
    names = (INDEX_FILE, CONFIG_FILE, PEFT_CONFIG_FILE, prefix_folder.CONFIG_FILE)
    return next((name for name in names if (folder / name).exists()), "config")


def recorded_quantization(folder: Path) -> Quantization | None:
    """How the base model was quantized while the folder's LoRA weights or adapters were trained, if it was."""
    for name in (INDEX_FILE, CONFIG_FILE):
        if (folder / name).exists():
            return Quantization.of_run(read_json_object(folder / name), folder)
    return None


def saved_heads(folder: Path) -> dict[str, Any]:
    """The `task_head` entry of a run that trained a head beside LoRA or adapters; empty for any other folder."""
    if is_adapter_folder(folder):
        saved = read_saved(folder)
        specs = {name: spec for name, (spec, _) in saved.heads.items()}
        return {"task_head": describe_heads(specs, saved.active_head)} if saved.active_head else {}
    if not (folder / CONFIG_FILE).exists():
        return {}
    heads = read_json_object(folder / CONFIG_FILE).get("task_head")
    return {"task_head": heads} if heads else {}


def config_of(name_or_path: str) -> dict[str, Any]:
    """The model's config, or its base model's if it is a folder of adapters, without fetching any weights."""
    folder, base_name = find_model(name_or_path)
    if base_name is None:
        return read_model_config(folder)
    return config_of(base_name) | saved_heads(folder)


def tokenizer_folder(name_or_path: str) -> Path:
    """The model's folder, or its base model's if it is a folder of adapters with no tokenizer."""
    folder = model_folder(name_or_path, weights=False)
    if any(folder.glob("tokenizer*")):
        return folder
    _, base_name = find_model(name_or_path)
    return folder if base_name is None else tokenizer_folder(base_name)
