"""Folds LoRA terms and trained rows into the model's own weights."""

import numpy as np

from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.adapters.lora_layers import LoraLayer
from paddle_trainers.adapters.stand_in import StandIn, replace_layer
from paddle_trainers.adapters.token_rows import TokenRows, shares_rows
from paddle_trainers.adapters.vocabulary import HEAD, set_table, table_rows, tables_of, untie
from paddle_trainers.framework import nn
from paddle_trainers.models.tensors import assign, to_array


def merged_table(path: str, layer: nn.Layer) -> np.ndarray:
    """What the embedding or the head computes with, as [tokens, width]."""
    if isinstance(layer, LoraLayer):
        return layer.merged_weight().T if path == HEAD else layer.merged_weight()
    rows = table_rows(path, layer)
    if isinstance(layer, TokenRows):
        rows = rows.astype(np.float32)
        rows[layer.ids] = to_array(layer.token_rows)
    return rows


def merge_lora(model: nn.Layer) -> None:
    """Leaves a plain model that computes the same. Its weights must be stored unquantized."""
    _merge_tables(model)
    for path, layer in lora_layers(model).items():
        assign(layer.weight, layer.merged_weight())
        replace_layer(model, path, layer.base)


def _merge_tables(model: nn.Layer) -> None:
    """Tied tables that were changed in different ways become two."""
    adapted = {path: layer for path, layer in tables_of(model).items() if isinstance(layer, StandIn)}
    stay_tied = not adapted or shares_rows(model)
    merged = {path: merged_table(path, layer) for path, layer in adapted.items()}
    for path, layer in adapted.items():
        replace_layer(model, path, layer.base)
    if not stay_tied:
        untie(model)
    for path, rows in merged.items():
        set_table(model, path, rows)
