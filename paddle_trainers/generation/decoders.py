"""Runs a model over a batch of prompts, then one token a row at a time."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from paddle_trainers.data.batches import padded
from paddle_trainers.data.packed import Packed
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Cursor, Spans
from paddle_trainers.models.llama_layers import LlamaLayers

Tensor = paddle.Tensor
Prompts = Sequence[Sequence[int]]


class Decoder(Protocol):
    """Both calls return the logits of each row's next token."""

    def start(self, prompts: Prompts, new_tokens: int) -> Tensor: ...

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        """Appends `tokens` to these `rows` of the last result, and drops the other rows."""


class FastDecoder:
    """A Llama on the fast path. Each row has a slot in a cache that is allocated once."""

    def __init__(self, model: Any, dtype: str | None = None) -> None:
        self.layers = LlamaLayers(model, dtype)

    def start(self, prompts: Prompts, new_tokens: int) -> Tensor:
        layers, rows = self.layers, Packed.of_prompts(prompts)
        spans, capacity = Spans(rows.lengths), int(rows.lengths.max()) + new_tokens
        shape = [len(prompts) * capacity, layers.heads.cache_width]
        self.caches = [paddle.empty(shape, layers.dtype) for _ in layers.projections]
        self.cursor = Cursor(np.arange(len(prompts)), rows.lengths - 1, capacity)
        places = paddle.to_tensor(np.repeat(self.cursor.slots * capacity, rows.lengths) + rows.positions)

        def attend(number: int, qkv: Tensor) -> Tensor:
            paddle.scatter_(self.caches[number], places, qkv[:, layers.heads.query_width :].astype(layers.dtype))
            return layers.ops.attention(qkv, spans, layers.heads)

        return layers.logits(layers.hidden(layers.embed(rows.ids), rows.positions, attend, spans.offsets[1:] - 1))

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        layers = self.layers
        cursor = self.cursor = Cursor(self.cursor.slots[rows], self.cursor.positions[rows] + 1, self.cursor.capacity)

        def attend(number: int, qkv: Tensor) -> Tensor:
            return layers.ops.cached_attention(qkv, self.caches[number], cursor, layers.heads)

        return layers.logits(layers.hidden(layers.embed(tokens), cursor.positions, attend))


class StockDecoder:
    """Any causal model through its own `forward`, padded on the left, with positions that skip the padding."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def _run(self, ids: np.ndarray, past: Any) -> Tensor:
        positions = (self.mask.cumsum(axis=1) - 1).clip(0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": self.mask, "position_ids": positions}
        tensors = {key: paddle.to_tensor(value) for key, value in inputs.items()}
        outputs = self.model(**tensors, past_key_values=past, use_cache=True, return_dict=True)
        self.past = outputs.past_key_values
        return outputs.logits[:, -1]

    def start(self, prompts: Prompts, new_tokens: int) -> Tensor:
        self.mask = padded([[1] * len(prompt) for prompt in prompts], 0, left=True)
        return self._run(padded(prompts, 0, left=True), None)

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        if not np.array_equal(rows, np.arange(len(self.mask))):
            index = paddle.to_tensor(rows)
            self.past = paddle.utils.map_structure(lambda tensor: paddle.gather(tensor, index), self.past)
        self.mask = np.pad(self.mask[rows], [(0, 0), (0, 1)], constant_values=1)
        return self._run(tokens[:, None], self.past)
