"""Trains a few tokens' rows of a frozen embedding or head. Gradients and optimizer state have only those rows' size."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from paddle_trainers.adapters.lora_layers import LoraLayer
from paddle_trainers.adapters.stand_in import StandIn, finished, new_parameter, projection_in, replace_layer
from paddle_trainers.adapters.vocabulary import HEAD, as_head, is_tied, table_rows, tables_of
from paddle_trainers.errors import UserError
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.projection import Projection, ProjectionLayer
from paddle_trainers.models.block import EmbeddingSpec, describe_embedding
from paddle_trainers.models.tensors import assign, to_array

Tensor: TypeAlias = paddle.Tensor


class TokenRows(StandIn):
    """`token_rows` takes the place of the table's rows of the tokens `ids`."""

    def __init__(self, path: str, base: nn.Layer, ids: Sequence[int], shared: Tensor | None) -> None:
        super().__init__(base)
        self.ids = list(ids)
        self._frozen_rows = table_rows(path, base)[self.ids].astype(np.float32)
        self.token_rows = new_parameter(self._frozen_rows, as_head(path, base).dtype) if shared is None else shared
        self.token_rows.decays = False

    def _change(self) -> Tensor:
        return self.token_rows.astype("float32") - paddle.to_tensor(self._frozen_rows)


class EmbeddingRows(TokenRows, ProjectionLayer):
    def forward(self, ids: Tensor) -> Tensor:
        return self._with_rows(ids.numpy(), self.base(ids))

    def describe(self) -> EmbeddingSpec:
        spec = describe_embedding(self.base)
        spec.epilogue = self._with_rows
        return spec

    def _with_rows(self, ids: np.ndarray, rows: Tensor) -> Tensor:
        order = np.argsort(self.ids)
        slots = order[np.searchsorted(self.ids, ids, sorter=order).clip(max=len(order) - 1)]
        is_trained = paddle.to_tensor(np.isin(ids, self.ids)[..., None])
        trained = nn.functional.embedding(paddle.to_tensor(slots), self.token_rows)
        return paddle.where(is_trained, trained.astype(rows.dtype), rows)


class HeadRows(TokenRows, ProjectionLayer):
    def forward(self, x: Tensor, **_: object) -> Tensor:
        """Some of PaddleNLP's models give their head an option of tensor parallelism."""
        return finished(self.base, self._with_rows(x, projection_in(self.base).matmul(x)))

    def projection(self) -> Projection:
        projection = projection_in(self.base)
        projection.epilogue = self._with_rows
        return projection

    def _with_rows(self, x: Tensor, logits: Tensor) -> Tensor:
        """In place, since a chunk of logits is large."""
        change = paddle.matmul(x, self._change().astype(x.dtype), transpose_y=True).astype(logits.dtype)
        return paddle.index_add_(logits, paddle.to_tensor(self.ids), logits.ndim - 1, change)


def token_rows_of(model: nn.Layer) -> dict[str, TokenRows]:
    return {path: layer for path, layer in tables_of(model).items() if isinstance(layer, TokenRows)}


def frozen_tables(model: nn.Layer) -> dict[str, nn.Layer]:
    """The tables that can learn no token but by trained rows: those that have no LoRA, and are not trained whole."""
    return {
        path: layer
        for path, layer in tables_of(model).items()
        if not isinstance(layer, LoraLayer) and as_head(path, layer).weight.stop_gradient
    }


def train_rows(model: nn.Layer, ids: Sequence[int]) -> None:
    """Trains these tokens in each frozen table, beside any that it trains already."""
    earlier = token_rows_of(model)
    ids_by_table = {}
    for path in frozen_tables(model):
        earlier_ids = earlier[path].ids if path in earlier else []
        ids_by_table[path] = earlier_ids + sorted(set(ids) - set(earlier_ids))
    put_rows(model, ids_by_table, shared=shares_rows(model) if earlier else is_tied(model))
    for path, layer in earlier.items():
        rows = token_rows_of(model)[path].token_rows
        assign(rows, np.concatenate([to_array(layer.token_rows), to_array(rows)[len(layer.ids) :]]))


def shares_rows(model: nn.Layer) -> bool:
    """Whether one parameter holds the trained rows of both tables."""
    parameters = [layer.token_rows for layer in token_rows_of(model).values()]
    return len(parameters) == 2 and parameters[0] is parameters[1]


def put_rows(model: nn.Layer, ids_by_table: Mapping[str, Sequence[int]], *, shared: bool) -> None:
    """With `shared`, the head has the embedding's parameter."""
    rows = None
    for path, base in tables_of(model).items():
        ids = ids_by_table.get(path)
        if not ids:
            continue
        size = model.config.vocab_size
        if not all(type(index) is int and 0 <= index < size for index in ids):
            raise UserError(f"trainable_token_indices must be ids from 0 to {size - 1}, not {list(ids)}.")
        layer = (HeadRows if path == HEAD else EmbeddingRows)(path, base, ids, rows)
        replace_layer(model, path, layer)
        rows = layer.token_rows if shared else None
