"""Reads the settings of a prefix-tuning folder, which is in PaddleNLP's format. Imports no Paddle."""

from pathlib import Path
from typing import Any

from paddle_trainers.checkpoint.adapters.lora_folder import named_base, versioned_settings
from paddle_trainers.errors import UserError
from paddle_trainers.models.hub import at_revision

FORMAT_VERSION = 1
CONFIG_FILE = "prefix_config.json"


def is_prefix_folder(folder: Path) -> bool:
    return (folder / CONFIG_FILE).exists()


def read_settings(folder: Path) -> dict[str, Any]:
    return versioned_settings(folder / CONFIG_FILE, FORMAT_VERSION)


def base_of_prefix(folder: Path) -> str:
    """The model that the prefix was trained on, at its revision."""
    settings = read_settings(folder)
    return at_revision(named_base(folder / CONFIG_FILE, settings), settings.get("revision"))


def refuse_prefix(folder: Path) -> None:
    """For what takes a model's weights or its LoRA."""
    if is_prefix_folder(folder):
        raise UserError(
            f"{folder} is a prefix-tuning run. A prefix is no part of a model's weights, so export and finetune cannot "
            "take it. Use it with generate, load_model or PaddleNLP's PrefixModelForCausalLM.from_pretrained."
        )
