"""The folder that is exported, and what it says of how its weights came about."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from paddle_trainers.adapters.manage import keep_only_lora
from paddle_trainers.adapters.merge import merge_lora
from paddle_trainers.checkpoint.adapters.prefix_folder import refuse_prefix
from paddle_trainers.checkpoint.loading import load_expanded
from paddle_trainers.checkpoint.manifest import SETTINGS_FILE
from paddle_trainers.checkpoint.model_folders import base_model_of, config_of, find_model, tokenizer_folder
from paddle_trainers.config.data import PLAIN_PROMPT, DataSettings
from paddle_trainers.data.text.prompts import stop_ids
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.config import read_model_config
from paddle_trainers.models.families import family_of
from paddle_trainers.models.hub import at_revision, folder_at_hand
from paddle_trainers.models.weights import weight_files
from paddle_trainers.storage import read_json_object


class ExportSource:
    """A run, a checkpoint or a model. For a folder that another program wrote, `manifest` and `settings` are empty.

    `revision` is that of an adapter's base model.
    """

    def __init__(self, folder: Path, manifest: Mapping[str, Any], revision: str | None = None) -> None:
        refuse_prefix(folder)
        self.folder = folder
        self.manifest = manifest
        self.settings = read_json_object(folder / SETTINGS_FILE) if manifest else {}
        self.name = at_revision(folder, revision)
        self.config = config_of(self.name)
        self.family = family_of(self.config)
        _, self.adapted_model = find_model(self.name)  # None for full weights

    @property
    def is_task_model(self) -> bool:
        return self.family.is_encoder or self.family.is_task_model(self.config)

    @property
    def is_causal_lm(self) -> bool:
        return self.family.is_decoder and not self.is_task_model

    @property
    def base_name(self) -> str | None:
        """The model that the training began from, if that is known."""
        if self.adapted_model:
            return self.adapted_model
        name = self.settings.get("model_name_or_path")
        is_pretrained = self.settings.get("continue_training", True)
        return at_revision(name, self.settings.get("revision")) if name and is_pretrained else None

    @cached_property
    def base_folder(self) -> Path | None:
        """An adapter's base is fetched. Full weights do without theirs, which is None if it is not whole here."""
        if self.adapted_model:
            return find_model(self.adapted_model, weights=True)[0]
        folder = folder_at_hand(self.base_name) if self.base_name else None
        return folder if folder and _holds_a_model(folder) else None

    @property
    def stored_dtype(self) -> str:
        """An adapter counts as float32, since in half precision a weight would swallow the small term added to it."""
        dtype = None if self.adapted_model else read_json_object(self.folder / "config.json").get("dtype")
        return dtype if dtype in ("float16", "bfloat16") else "float32"

    def merged_model(self, dtype: str = "float32") -> paddle.nn.Layer:
        """A plain model, with any LoRA weights folded into its own."""
        model = load_expanded(self.name, dtype)
        keep_only_lora(model)
        merge_lora(model)
        return model

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer.from_folder(tokenizer_folder(self.name))

    @property
    def chat(self) -> bool:
        """Whether prompts go through the chat template."""
        recorded = self.manifest.get("chat")
        return self.tokenizer.chat_template is not None if recorded is None else recorded

    @property
    def prompt_template(self) -> str:
        return self.settings.get("prompt_template") or PLAIN_PROMPT

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end a causal language model's answer."""
        return stop_ids(DataSettings(), self.tokenizer, chat=self.chat)


def _holds_a_model(folder: Path) -> bool:
    try:
        if base_model_of(folder):
            return False
        read_model_config(folder)
        return all(path.exists() for path in weight_files(folder))
    except UserError:
        return False
