"""Runs a model over a batch of prompts, then one token a row at a time."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from paddle_trainers.data.batching.batches import padded
from paddle_trainers.data.batching.unpadded import UnpaddedBatch
from paddle_trainers.framework import paddle
from paddle_trainers.generation.cache import KVCache
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.runners.llama_layers import LlamaLayers

Tensor: TypeAlias = paddle.Tensor
Prompts = Sequence[Sequence[int]]


class Decoder(Protocol):
    """Both calls return the logits of each row's next token."""

    def start(self, prompts: Prompts, new_tokens: int, beams: int = 1) -> Tensor:
        """One row a prompt, which may later branch into as many as `beams`."""

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        """Appends `tokens` to these `rows` of the last result, and drops the other rows.

        A row may be named more than once. The rows of one prompt stay together, in the prompts' order.
        """


def pick_rows(state: Any, rows: np.ndarray, count: int) -> Any:
    """These rows of every tensor in `state`, each of which has `count`."""
    if np.array_equal(rows, np.arange(count)):
        return state
    index = paddle.to_tensor(rows)
    return paddle.utils.map_structure(lambda tensor: paddle.gather(tensor, index), state)


class FastDecoder:
    """A Llama on the fast path. Each row has a slot in a cache that is allocated once."""

    def __init__(self, model: Any, dtype: str | None = None) -> None:
        self.layers = LlamaLayers(model, dtype)

    def start(self, prompts: Prompts, new_tokens: int, beams: int = 1) -> Tensor:
        layers, rows = self.layers, UnpaddedBatch.of_prompts(prompts)
        spans, shape = Spans(rows.lengths), (len(layers.projections), layers.heads.cache_width)
        cache = self.cache = KVCache(*shape, layers.dtype, rows.lengths, new_tokens, beams)
        places = paddle.to_tensor(np.repeat(cache.cursor.slots * cache.cursor.capacity, rows.lengths) + rows.positions)

        def attend(number: int, qkv: Tensor) -> Tensor:
            paddle.scatter_(cache.layers[number], places, qkv[:, layers.heads.query_width :].astype(layers.dtype))
            return layers.ops.attention(qkv, spans, layers.heads)

        return layers.logits(layers.hidden(layers.embed(rows.ids), rows.positions, attend, spans.offsets[1:] - 1))

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        layers, cursor = self.layers, self.cache.follow(rows)

        def attend(number: int, qkv: Tensor) -> Tensor:
            return layers.ops.cached_attention(qkv, self.cache.layers[number], cursor, layers.heads)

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

    def start(self, prompts: Prompts, new_tokens: int, beams: int = 1) -> Tensor:
        self.mask = padded([[1] * len(prompt) for prompt in prompts], 0, left=True)
        return self._run(padded(prompts, 0, left=True), None)

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        self.past = pick_rows(self.past, rows, len(self.mask))
        self.mask = np.pad(self.mask[rows], [(0, 0), (0, 1)], constant_values=1)
        return self._run(tokens[:, None], self.past)
