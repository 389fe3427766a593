"""Describes the LoRA of `add_lora` for its folder, and puts a folder's LoRA on a model."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_trainers.adapters.lora import attach_lora, lora_config_of
from paddle_trainers.checkpoint.adapters import lora_folder
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.tensors import fill


def lora_config(model: paddle.nn.Layer) -> dict[str, Any]:
    """The content of lora_config.json."""
    config = lora_config_of(model)
    assert config is not None
    settings = {
        "base_model_name_or_path": getattr(model, "base_name", None),
        "revision": getattr(model, "base_revision", None),
        "base_digest": getattr(model, "base_digest", None),
    }
    task_head = getattr(getattr(model, "config", None), "task_head", None)
    if task_head:
        settings["task_head"] = task_head
    return settings | {
        "r": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": config.dropout,
        "rslora": config.rslora,
        "lora_plus_scale": config.plus_scale,
        "target_modules": [re.escape(path) for path in config.target_modules],
    }


def load_lora(model: paddle.nn.Layer, folder: Path) -> paddle.nn.Layer:
    """Puts the folder's adapter on the model, ready to be trained further; returns the model."""
    if not lora_folder.is_lora_folder(folder):
        raise UserError(
            f"{folder} is not a LoRA folder: it has neither {lora_folder.CONFIG_FILE} nor "
            f"{lora_folder.PEFT_CONFIG_FILE}."
        )
    settings = lora_folder.read_settings(folder)
    config = lora_folder.parse_config(folder, settings)
    digest = getattr(model, "base_digest", None)
    if digest and settings.get("base_digest") not in (None, digest):
        raise UserError(
            f"The adapter in {folder} was trained on other weights than {model.base_name} holds now. "
            f"Use the model that it was trained on: {settings.get('base_model_name_or_path')}, as it was then."
        )
    arrays = lora_folder.read_arrays(folder, model)
    targets = lora_folder.targets_in(arrays)
    if not targets:
        raise UserError(f"{folder} holds no LoRA weights. Name the folder of a LoRA run.")
    attach_lora(model, replace(config, target_modules=targets))
    trained = {name: parameter for name, parameter in model.named_parameters() if not parameter.stop_gradient}
    unused = fill(trained, arrays.items(), folder)
    if unused:
        raise UserError(f"{folder} holds {unused[0]}, which is no LoRA weight. Merge it with the tool that made it.")
    return model
