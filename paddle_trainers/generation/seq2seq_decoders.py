"""Runs an encoder over a batch of sources, then its decoder one token a row at a time."""

from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.data.batching.batches import padded
from paddle_trainers.data.batching.unpadded import UnpaddedBatch
from paddle_trainers.framework import paddle
from paddle_trainers.generation.cache import KVCache
from paddle_trainers.generation.decoders import Prompts, pick_rows
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.runners.seq2seq_layers import Seq2SeqLayers

Tensor: TypeAlias = paddle.Tensor


class FastSeq2SeqDecoder:
    """On the fast path. All beams of a source attend to one copy of its keys and values."""

    def __init__(self, layers: Seq2SeqLayers, start_id: int) -> None:
        self.layers, self.start_id = layers, start_id

    def start(self, prompts: Prompts, new_tokens: int, beams: int = 1) -> Tensor:
        rows, stack = UnpaddedBatch.of_prompts(prompts), self.layers.decoder
        self.sources, self.owners = Spans(rows.lengths), np.arange(len(prompts))
        memory = self.layers.encoder.hidden(rows.ids, rows.positions, self.sources)
        self.memories = [stack.keys_and_values(block.cross, memory) for block in stack.blocks if block.cross]
        shape = len(stack.blocks), stack.heads.cache_width
        self.cache = KVCache(*shape, self.layers.dtype, np.ones_like(rows.lengths), new_tokens, beams)
        self.bias = stack.position_bias(self.cache.cursor.capacity)
        return self._step(np.full_like(rows.lengths, self.start_id), Spans(np.ones_like(rows.lengths)))

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        self.cache.follow(rows)
        owners, counts = np.unique(self.cache.owners, return_counts=True)
        if len(owners) < len(self.owners):
            kept = np.isin(self.owners, owners)
            entries = np.flatnonzero(np.repeat(kept, self.sources.lengths))
            self.memories = pick_rows(self.memories, entries, self.sources.tokens)
            self.sources, self.owners = Spans(self.sources.lengths[kept]), owners
        return self._step(tokens, Spans(counts))

    def _step(self, tokens: np.ndarray, rows: Spans) -> Tensor:
        stack, ops, cursor = self.layers.decoder, self.layers.ops, self.cache.cursor

        def own(number: int, x: Tensor, seed: int) -> Tensor:
            qkv = ops.linear(x, stack.blocks[number].own.inner)
            return ops.cached_attention(qkv, self.cache.layers[number], cursor, stack.heads, stack.scale, self.bias)

        def cross(number: int, x: Tensor, seed: int) -> Tensor:
            layer = stack.blocks[number].cross
            assert layer is not None
            return stack.attend(layer, x, self.memories[number], (rows, self.sources), seed)

        hidden = stack.run(tokens, cursor.positions, lambda number, *rest: stack.block(number, own, cross, *rest))
        return self.layers.logits(hidden)


class StockSeq2SeqDecoder:
    """Any of PaddleNLP's encoder-decoders through its own `forward`."""

    def __init__(self, model: Any, start_id: int) -> None:
        self.model, self.start_id = model, start_id

    def _run(self, tokens: np.ndarray, **inputs: Any) -> Tensor:
        ids = paddle.to_tensor(tokens[:, None])
        outputs = self.model(decoder_input_ids=ids, use_cache=True, return_dict=True, **inputs)
        self.state = inputs["attention_mask"], outputs.encoder_last_hidden_state, outputs.past_key_values
        return outputs.logits[:, -1]

    def start(self, prompts: Prompts, new_tokens: int, beams: int = 1) -> Tensor:
        ids, mask = padded(prompts, 0), padded([[1] * len(prompt) for prompt in prompts], 0)
        first = np.full(len(prompts), self.start_id, np.int64)
        return self._run(first, input_ids=paddle.to_tensor(ids), attention_mask=paddle.to_tensor(mask))

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        mask, memory, cache = pick_rows(self.state, rows, len(self.state[0]))
        return self._run(tokens, attention_mask=mask, encoder_output=(memory,), cache=cache)
