"""Runs an encoder over a batch of sources, then its decoder one token a row at a time."""
# MIGRATE: use fast_decoders

from typing import TypeAlias

import numpy as np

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
        self.cache.advance(rows)
        owners, counts = np.unique(self.cache.prompt_of_rows, return_counts=True)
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
