"""What a folder says about its model, also where it holds only adapters for another. Imports no Paddle."""

from pathlib import Path
from typing import Any

from paddle_trainers.checkpoint.adapters.index import base_of_adapters, is_adapter_folder, read_saved
from paddle_trainers.checkpoint.adapters.lora_folder import CONFIG_FILE, base_of, is_lora_folder
from paddle_trainers.models.config import read_model_config
from paddle_trainers.models.head_spec import describe_heads
from paddle_trainers.models.hub import model_folder
from paddle_trainers.storage import read_json_object


def base_model_of(folder: Path) -> str | None:
    """The model that a folder of adapters or of LoRA weights adds to; None for a whole model."""
    if is_adapter_folder(folder):
        return base_of_adapters(folder)
    if is_lora_folder(folder):
        return base_of(folder)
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
    folder = model_folder(name_or_path, weights=False)
    base_name = base_model_of(folder)
    if base_name is None:
        return read_model_config(folder)
    return config_of(base_name) | saved_heads(folder)


def tokenizer_folder(name_or_path: str) -> Path:
    """The model's folder, or its base model's if it is a folder of adapters with no tokenizer."""
    folder = model_folder(name_or_path, weights=False)
    if any(folder.glob("tokenizer*")):
        return folder
    base_name = base_model_of(folder)
    return folder if base_name is None else tokenizer_folder(base_name)
