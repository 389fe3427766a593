"""The entries of a checkpoint's manifest that describe its adapters. A run resumes only if they are the same."""

from paddle_trainers.adapters.lora import lora_config_of
from paddle_trainers.adapters.modules import Adapters
from paddle_trainers.checkpoint.adapters.stored_forms import setup_identity
from paddle_trainers.framework import paddle


def adapters_identity(adapters: Adapters) -> str:
    """The `adapters` entry."""
    return setup_identity(adapters.active, {name: module.config for name, module in adapters.items()})


def lora_identity(model: paddle.nn.Layer) -> str:
    """The `lora` entry."""
    config = lora_config_of(model)
    if config is None:
        return "off"
    return f"rank {config.rank}, scale {config.scale:g}, on {len(config.target_modules)} layers"
