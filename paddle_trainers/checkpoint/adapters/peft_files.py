"""Writes a causal language model's adapter as peft reads it."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.adapters.lora import lora_config_of, lora_layers, whole_weights
from paddle_trainers.adapters.lora_layers import LoraEmbedding
from paddle_trainers.adapters.merge import merged_table
from paddle_trainers.adapters.token_rows import TokenRows, shares_rows
from paddle_trainers.adapters.vocabulary import HEAD, as_head, is_tied, table_rows, tables_of
from paddle_trainers.checkpoint.adapters.lora_folder import PEFT_CONFIG_FILE, PEFT_PREFIX, PEFT_WEIGHTS_FILE
from paddle_trainers.framework import nn
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.tensors import to_array
from paddle_trainers.models.weights import write_weights
from paddle_trainers.storage import write_json


class _PeftAdapter:
    """The arrays by their names in peft, and the parts of its config that say what they are."""

    def __init__(self, model: nn.Layer) -> None:
        self.model = model
        self.family = family_of_model(model)
        self.arrays: dict[str, np.ndarray] = {}
        self.modules_to_save: set[str] = set()
        self.token_indices: dict[str, list[int]] = {}
        self._add_lora()
        self._add_whole_layers()
        self._add_tables()

    def _add(self, path: str, ending: str, array: np.ndarray) -> None:
        self.arrays[f"{PEFT_PREFIX}{self.family.torch_name(path)}.{ending}"] = array

    def _add_lora(self) -> None:
        """peft stores A as [rank, in] and B as [out, rank]."""
        for path, layer in lora_layers(self.model).items():
            ending = "lora_embedding_{}" if isinstance(layer, LoraEmbedding) else "lora_{}.weight"
            self._add(path, ending.format("A"), to_array(layer.lora_A).T)
            self._add(path, ending.format("B"), to_array(layer.lora_B).T)
            if layer.config.use_dora:
                self._add(path, "lora_magnitude_vector", to_array(layer.lora_magnitude))

    def _add_whole_layers(self) -> None:
        with_lora = lora_layers(self.model)
        layers = dict(self.model.named_sublayers())
        paths = {name.rpartition(".")[0] for name in whole_weights(self.model)} - tables_of(self.model).keys()
        for path in sorted(paths):
            layer = with_lora[path].base if path in with_lora else layers[path]
            if path not in with_lora:
                self.modules_to_save.add(self.family.torch_name(path))
            for name, parameter in layer.named_parameters():
                array = to_array(parameter)
                is_transposed = self.family.is_transposed(f"{path}.{name}", array.ndim)
                self._add(
                    path, f"base_layer.{name}" if path in with_lora else name, array.T if is_transposed else array
                )

    def _add_tables(self) -> None:
        model = self.model
        with_lora = lora_layers(model)
        whole = set(map(id, whole_weights(model).values()))
        is_untied = getattr(model, "is_untied_by_lora", False)
        for path, layer in tables_of(model).items():
            is_whole = id(as_head(path, layer).weight) in whole
            has_rows = isinstance(layer, TokenRows)
            # peft gives the trained rows of a tied embedding to the head too.
            has_own_rows = has_rows and path != HEAD and (is_tied(model) or is_untied) and not shares_rows(model)
            if path in with_lora:
                if is_whole:
                    self._add(path, "base_layer.weight", table_rows(path, layer))
            elif is_whole or has_own_rows:
                self.modules_to_save.add(self.family.torch_name(path))
                self._add(path, "weight", merged_table(path, layer))
            elif has_rows and not (path == HEAD and shares_rows(model)):
                self.token_indices[self.family.torch_name(path).rpartition(".")[2]] = layer.ids
                self._add(path, "token_adapter.trainable_tokens_delta", to_array(layer.token_rows))


def write_peft(model: nn.Layer, folder: Path) -> None:
    adapter = _PeftAdapter(model)
    write_weights(folder / PEFT_WEIGHTS_FILE, adapter.arrays, "pt")

    family = adapter.family
    lora = lora_config_of(model)
    assert lora is not None, "the model has no LoRA"
    alpha = lora.effective_alpha
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.base_name,
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rslora,
        "target_modules": _target_modules(model),
        "bias": "none",
        "inference_mode": True,
    }
    own = {re.escape(family.torch_name(path)): layer.own for path, layer in lora_layers(model).items()}
    linears = [path for path in lora.target_modules if path not in tables_of(model)]
    optional = {
        "revision": model.base_revision,
        "fan_in_fan_out": any(not family.is_transposed(f"{path}.weight", 2) for path in linears),
        "use_dora": lora.use_dora,
        "rank_pattern": {name: each.rank for name, each in own.items() if each.rank != lora.rank},
        "alpha_pattern": {name: each.alpha for name, each in own.items() if each.alpha != alpha},
        "modules_to_save": sorted(adapter.modules_to_save),
        "trainable_token_indices": adapter.token_indices,
    }
    write_json(folder / PEFT_CONFIG_FILE, settings | {key: value for key, value in optional.items() if value})


def _target_modules(model: nn.Layer) -> list[str]:
    """Short names, such as q_proj, if every layer of those names has LoRA; or else whole paths."""
    family = family_of_model(model)
    paths = {family.torch_name(path) for path in lora_layers(model)}
    short_names = {path.rpartition(".")[2] for path in paths}
    all_paths = [family.torch_name(path) for path, _ in model.named_sublayers()]
    same_named = {path for path in all_paths if path.rpartition(".")[2] in short_names}
    return sorted(short_names if same_named == paths else paths)
