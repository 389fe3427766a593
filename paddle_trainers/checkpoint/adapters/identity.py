"""The entries of a checkpoint's manifest that describe its adapters. A run resumes only if they are the same."""

import hashlib

from paddle_trainers.adapters.lora import lora_config_of
from paddle_trainers.adapters.modules import Adapters
from paddle_trainers.adapters.token_rows import token_rows_of
from paddle_trainers.adapters.wrappers import has_prefix, is_wrapper
from paddle_trainers.checkpoint.adapters.stored_forms import setup_identity
from paddle_trainers.framework import paddle


def adapters_identity(adapters: Adapters) -> str:
    """The `adapters` entry."""
    return setup_identity(adapters.active, {name: module.config for name, module in adapters.items()})


def wrapper_identity(model: paddle.nn.Layer) -> dict[str, float]:
    """What the shapes of the weights do not tell of PaddleNLP's LoRAModel."""
    return {"lora_scale": model.lora_config.scaling} if is_wrapper(model) and not has_prefix(model) else {}


def lora_identity(model: paddle.nn.Layer) -> str:
    """The `lora` entry."""
    config = lora_config_of(model)
    if config is None:
        return "off"
    parts = [f"rank {config.rank}, scale {config.scale:g}, on {len(config.target_modules)} layers"]
    if config.use_dora:
        parts.append("DoRA")
    if config.rank_pattern or config.alpha_pattern:
        patterns = repr((config.rank_pattern, config.alpha_pattern))
        parts.append(f"ranks and alphas by layer {hashlib.sha256(patterns.encode()).hexdigest()[:8]}")
    token_ids = sorted({index for layer in token_rows_of(model).values() for index in layer.ids})
    if token_ids:
        parts.append(f"rows of the tokens {token_ids}")
    return ", ".join(parts)
