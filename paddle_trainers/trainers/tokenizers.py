"""The tokenizer that reads a trainer's rows, and the one that its user sees."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from paddle_trainers.checkpoint.model_folders import tokenizer_folder
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.hub import at_revision, model_folder
from paddle_trainers.models.tokenizer import load_tokenizer
from paddle_trainers.models.weights import GENERATION_CONFIG_FILE
from paddle_trainers.storage import write_json

AnyTokenizer: TypeAlias = PretrainedTokenizerBase | TextTokenizer


def stored_tokenizer(settings: FinetuneSettings, model_name: str) -> TextTokenizer:
    """The model's, unless the settings name another, or `lora_path` has one with more tokens."""
    tokenizer = TextTokenizer.from_folder(tokenizer_folder(settings.tokenizer_name_or_path or model_name))
    if settings.lora_path and not settings.tokenizer_name_or_path:
        folder = model_folder(settings.lora_path)
        own = TextTokenizer.from_folder(folder) if (folder / "tokenizer.json").exists() else tokenizer
        if own.vocab_size > tokenizer.vocab_size:
            return own
    return tokenizer


def origin_of(model: paddle.nn.Layer) -> str | None:
    """The folder or the name that `load_model` read the model from, if it did."""
    folder = getattr(model, "loaded_from", None)
    if folder is not None:
        return os.fspath(folder)
    name = getattr(model, "base_name", None)
    return name and at_revision(name, getattr(model, "base_revision", None))


def as_text_tokenizer(tokenizer: AnyTokenizer, config: Mapping[str, Any]) -> TextTokenizer:
    """A copy, which reading may change. `config` is the model's, and names the tokens that end an answer."""
    if not hasattr(tokenizer, "save_pretrained"):
        raise UserError(f"The tokenizer is a {type(tokenizer).__name__}. Pass what load_tokenizer(name) gives.")
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, GENERATION_CONFIG_FILE), {"eos_token_id": config.get("eos_token_id")})
        tokenizer.save_pretrained(folder)
        return TextTokenizer.from_folder(folder)


def as_paddlenlp_tokenizer(tokenizer: TextTokenizer) -> PretrainedTokenizerBase:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return load_tokenizer(folder)
