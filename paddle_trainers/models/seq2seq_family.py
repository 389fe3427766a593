"""What encoder-decoder models have in common. Imports no Paddle."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paddle_trainers.errors import UserError
from paddle_trainers.models.family import LM_HEAD_WEIGHT, ModelFamily, ModelKind, check_choices, check_sizes
from paddle_trainers.models.weights import GENERATION_CONFIG_FILE, NamedArray, StoredWeights, same_values
from paddle_trainers.storage import read_json_object

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig

_TOKEN_KEYS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
_GENERATION_KEYS = (*_TOKEN_KEYS, "forced_bos_token_id", "forced_eos_token_id")
_EMBEDDING = re.compile(r"(^|\.)(shared|embed_tokens)\.weight$")
_HEAD_NAMES = (LM_HEAD_WEIGHT, "lm_head_weight")


class Seq2SeqFamily(ModelFamily):
    """An encoder and a decoder with one embedding, `shared`, which may be the language-model head too."""

    kind = ModelKind.ENCODER_DECODER
    backbone_parts = ("shared", "encoder", "decoder")
    table_names: tuple[str, ...] = ("embed", "shared")

    size_keys: tuple[str, ...]  # positive integers, besides vocab_size and d_model
    other_keys: tuple[str, ...]  # whatever else decides what the model computes
    choices: Mapping[str, Collection[object]]  # the keys of which the model computes only some values
    torch_defaults: Mapping[str, object]  # where transformers has another default than PaddleNLP

    def read_settings(self, settings: dict[str, Any], path: Path) -> dict[str, Any]:
        given_sizes = [key for key in ("vocab_size", "d_model", *self.size_keys) if settings.get(key) is not None]
        check_sizes(settings, given_sizes, path)
        check_choices(settings, self.choices, path)
        return settings

    def paddle_config(
        self, settings: Mapping[str, Any], folder: Path, overrides: Mapping[str, Any]
    ) -> PretrainedConfig:
        return self.model_class().config_class(**{**self.model_settings(settings, folder), **overrides})

    def model_settings(self, settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """What the model computes, and its special tokens. A preferred search, such as num_beams, is left out."""
        settings = dict(settings)
        if (folder / GENERATION_CONFIG_FILE).exists():
            generation = read_json_object(folder / GENERATION_CONFIG_FILE)
            settings.update({key: generation[key] for key in _GENERATION_KEYS if generation.get(key) is not None})
        if settings.get("force_bos_token_to_be_generated") and settings.get("forced_bos_token_id") is None:
            settings["forced_bos_token_id"] = settings.get("bos_token_id", 0)
        keys = ("vocab_size", "d_model", "tie_word_embeddings", *self.size_keys, *self.other_keys, *_GENERATION_KEYS)
        return {**self.torch_defaults, **{key: settings[key] for key in keys if key in settings}}

    def torch_settings(self, config: PretrainedConfig, tied: bool) -> dict[str, Any]:
        keys = ("model_type", "vocab_size", "d_model", *self.size_keys, *self.other_keys, *_TOKEN_KEYS)
        return {
            "is_encoder_decoder": True,
            "tie_word_embeddings": tied,
            **{key: getattr(config, key, None) for key in keys},
        }

    def generation_settings(self, config: PretrainedConfig) -> dict[str, Any]:
        return {key: getattr(config, key, None) for key in _GENERATION_KEYS}

    def hidden_size(self, config: PretrainedConfig) -> int:
        return config.d_model

    def is_task_model(self, settings: Mapping[str, Any]) -> bool:
        return False

    def read_weights(self, stored: StoredWeights, config: PretrainedConfig) -> Iterator[NamedArray]:
        """Files hold the embedding and the head under several names, once or more. They decide if the two are tied."""
        arrays = dict(stored.arrays())
        embeddings = [arrays.pop(name) for name in list(arrays) if _EMBEDDING.search(name)]
        heads = [self.head_as_table(arrays.pop(name), stored) for name in _HEAD_NAMES if name in arrays]
        if not embeddings and not (heads and config.tie_word_embeddings):
            raise UserError(f"{stored.folder} lacks the model's embedding. Fetch the files again.")
        embedding = embeddings[0] if embeddings else heads[0]
        head = heads[0] if heads else embedding
        if config.tie_word_embeddings and head is not embedding and not same_values(head, embedding):
            self.untie(config, stored.folder)

        weights = dict(self.to_paddle_layout(arrays.items(), stored.from_torch, config))
        weights[f"{self.backbone_name}.shared.weight"] = embedding
        self.add_head_weights(weights, head, config)
        # Each array is let go as soon as the model has its copy.
        return ((name, weights.pop(name)) for name in list(weights))

    def head_as_table(self, head: np.ndarray, stored: StoredWeights) -> np.ndarray:
        """A stored head as [tokens, width]."""
        return head

    @abstractmethod
    def untie(self, config: PretrainedConfig, folder: Path) -> None:
        """Corrects or refuses a config that ties the head to the embedding, where the files hold two that differ."""

    @abstractmethod
    def add_head_weights(self, weights: dict[str, np.ndarray], head: np.ndarray, config: PretrainedConfig) -> None:
        """Adds the weights of the model's head, given its matrix as [tokens, width]."""
