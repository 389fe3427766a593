"""A causal language model's two tables of tokens, the embedding and the head: finding, resizing and untying them."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from paddle_trainers.adapters.sites import backbone_of
from paddle_trainers.adapters.stand_in import StandIn, new_parameter, projection_in, replace_parameter
from paddle_trainers.errors import UserError
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.projection import Projection
from paddle_trainers.models.block import describe_embedding
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.tensors import assign, editing, peek, to_array

HEAD = "lm_head"
_EMBEDDING = "embed_tokens"


class GrowingTokenizer(Protocol):
    """The part of a `tokenizers.Tokenizer` that adds tokens."""

    def token_to_id(self, token: str) -> int | None: ...

    def add_special_tokens(self, tokens: list[str]) -> int: ...


def tables_of(model: nn.Layer) -> dict[str, nn.Layer]:
    """The embedding and then the head, by path. A task's model may lack the head. Other families have neither."""
    family = family_of_model(model)
    backbone = backbone_of(model)
    if not (family.is_supported and family.is_decoder) or backbone is model:
        return {}
    tables = {f"{model.base_model_prefix}.{_EMBEDDING}": getattr(backbone, _EMBEDDING)}
    if getattr(model, HEAD, None) is not None:
        tables[HEAD] = model.lm_head
    return tables


def require_tables(model: nn.Layer, key: str) -> dict[str, nn.Layer]:
    tables = tables_of(model)
    if not tables:
        raise UserError(
            f"{key} is for the decoders that docs/reference/models.md lists, and this is a {type(model).__name__}."
        )
    return tables


def as_head(path: str, layer: nn.Layer) -> Projection:
    """Either table's own weight, as the projection from states to tokens."""
    base = layer.base if isinstance(layer, StandIn) else layer
    return projection_in(base) if path == HEAD else Projection(describe_embedding(base).tokens, transposed=True)


def table_rows(path: str, layer: nn.Layer) -> np.ndarray:
    """The stored table as [tokens, width]. Read it before the table changes."""
    projection = as_head(path, layer)
    if type(projection) is not Projection:
        return to_array(projection.dense_weight()).T
    array = peek(projection.weight)
    return array if projection.transposed else array.T


def is_tied(model: nn.Layer) -> bool:
    weights = [as_head(path, layer).weight for path, layer in tables_of(model).items()]
    return len(weights) == 2 and weights[0] is weights[1]


def untie(model: nn.Layer) -> None:
    """Gives a tied head a copy of its own. Neither table may have a stand-in."""
    if not is_tied(model):
        return
    head = model.lm_head
    shared = head.weight
    head.weight = new_parameter(table_rows(HEAD, head).T, shared.dtype)
    head.weight.stop_gradient = shared.stop_gradient
    head.transpose_y = False
    model.config.tie_word_embeddings = False


def set_table(model: nn.Layer, path: str, rows: np.ndarray, dtype: paddle.dtype | None = None) -> None:
    """Makes `rows` the table, and so the other too if they are tied. Their number may be another than before."""
    projection = as_head(path, tables_of(model)[path])
    if type(projection) is not Projection:
        raise UserError(f"{path} is quantized, so its rows cannot be changed. Load the model without quantization.")
    weight = projection.weight
    stored = rows if projection.transposed else rows.T
    if list(stored.shape) == list(weight.shape) and dtype in (None, weight.dtype):
        assign(weight, stored)
    else:
        replace_parameter(model, weight, stored, dtype or weight.dtype)


def grow(model: nn.Layer, size: int, new_ids: Sequence[int] = ()) -> None:
    """Gives the tables at least `size` rows."""
    resize(model, max(size, model.config.vocab_size), new_ids)


def resize(model: nn.Layer, size: int, new_ids: Sequence[int] = ()) -> None:
    """Gives the tables `size` rows. Added rows, and spare ones among `new_ids`, become the mean row."""
    tables = require_tables(model, "A larger vocabulary")
    if is_tied(model):
        del tables[HEAD]
    for path, layer in tables.items():
        old = table_rows(path, layer)[:size]
        mean = old[: min(new_ids, default=len(old))].mean(axis=0, dtype=np.float64)
        is_replaced = size != model.config.vocab_size
        if is_replaced:
            set_table(model, path, np.broadcast_to(mean.astype(old.dtype), (size, len(mean))))
        projection = as_head(path, layer)
        with editing(projection.weight) as stored:
            rows = stored if projection.transposed else stored.T
            if is_replaced:
                rows[: len(old)] = old
            rows[list(new_ids)] = mean
    model.config.vocab_size = size
    backbone_of(model).config.vocab_size = size


def add_special_tokens(tokenizer: GrowingTokenizer, tokens: Sequence[str]) -> tuple[list[int], list[int]]:
    """Makes each text one special token. Returns the ids of all, and those of the ones that the tokenizer lacked."""
    if isinstance(tokens, str) or not all(isinstance(token, str) and token.strip() for token in tokens):
        raise UserError(f"additional_special_tokens must be a list of texts that are not blank, not {tokens!r}.")
    known = {tokenizer.token_to_id(token) for token in tokens}
    tokenizer.add_special_tokens(list(tokens))
    ids = sorted({tokenizer.token_to_id(token) or 0 for token in tokens})
    return ids, [index for index in ids if index not in known]
