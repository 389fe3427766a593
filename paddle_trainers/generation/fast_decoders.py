"""Decoding on the fast path: the shared Transformer, with its self-attention over a `KVCache`."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np

from paddle_trainers.data.batching.unpadded import UnpaddedBatch
from paddle_trainers.framework import paddle
from paddle_trainers.generation.cache import KVCache
from paddle_trainers.generation.decoders import Prompts, pick_rows
from paddle_trainers.kernels.native import checked_indices
from paddle_trainers.kernels.operands import AttentionOptions, CacheCursor, Spans
from paddle_trainers.kernels.recording import NotReplayable, Recording, Replay
from paddle_trainers.models.block import RotaryTables
from paddle_trainers.runners.transformer import EncoderMemory, TransformerStack

Tensor: TypeAlias = paddle.Tensor

_ATTEMPTS_TO_RECORD = 2  # the first pass on so many rows may fill a cache with Paddle's own operations


class DecodingModel(Protocol):
    """What decoding needs of a model, such as a `FastLanguageModel`."""

    @property
    def encoder(self) -> TransformerStack | None: ...

    @property
    def decoder(self) -> TransformerStack: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


class _CachedDecoder:
    def __init__(self, model: DecodingModel) -> None:
        self.model = model
        self.stack = model.decoder

    def _allocate(self, prompt_lengths: np.ndarray, max_new_tokens: int, num_beams: int) -> None:
        stack = self.stack
        num_layers = len(stack.spec.blocks)
        self.cache = KVCache(num_layers, stack.heads.kv_width, stack.dtype, prompt_lengths, max_new_tokens, num_beams)
        capacity = self.cache.cursor.capacity
        self.position_bias = stack.position_bias(capacity)
        rotaries = [block.attention.rotary for block in stack.spec.blocks]
        table_lengths = [each.cos.size // stack.heads.head_dim for each in rotaries if isinstance(each, RotaryTables)]
        positions = np.arange(min([capacity, *table_lengths]))
        self._angle_tables = stack.rotary_angles(positions, row_lengths=positions + 1)

    def _step(self, tokens: np.ndarray, memory: EncoderMemory | None = None) -> Tensor:
        """The logits after one token a row, which stands at the cache's cursor."""
        return self.model.logits(self._blocks(self.cache.cursor, memory, *self._block_inputs(tokens)))

    def _block_inputs(self, tokens: np.ndarray) -> list[Tensor]:
        """The embedded tokens, and then the cosines and the sines of each kind of rotation."""
        positions, _ = self.cache.cursor.on_device
        inputs = [self.stack.embed(tokens, positions)]
        for cos, sin, _ in self._angle_tables.values():
            inputs += [paddle.gather(cos, positions), paddle.gather(sin, positions)]
        return inputs

    def _blocks(self, cursor: CacheCursor, memory: EncoderMemory | None, x: Tensor, *cos_and_sin: Tensor) -> Tensor:
        stack = self.stack
        tables = zip(self._angle_tables.items(), cos_and_sin[::2], cos_and_sin[1::2], strict=True)
        angles = {rotary: table._replace(cos=cos, sin=sin) for (rotary, table), cos, sin in tables}

        def attend(number: int, qkv: Tensor, options: AttentionOptions) -> Tensor:
            layer = self.cache.layers[number]
            return stack.ops.cached_attention(qkv, layer, cursor, stack.heads, options, self.position_bias)

        return stack.forward(x, cursor.positions, attend, memory=memory, angles=angles)


class FastDecoder(_CachedDecoder):
    """A causal language model. The prompts fill the cache in one pass, without padding.

    On a CPU the first step after that is recorded, and the others replay it if they can.
    """

    replay: Replay | None = None

    def _allocate(self, prompt_lengths: np.ndarray, max_new_tokens: int, num_beams: int) -> None:
        super()._allocate(prompt_lengths, max_new_tokens, num_beams)
        self.replay = None
        self._attempts_left = _ATTEMPTS_TO_RECORD if self.cache.layers[0].place.is_cpu_place() else 0

    def start(self, prompts: Prompts, max_new_tokens: int, num_beams: int = 1) -> Tensor:
        stack = self.stack
        rows = UnpaddedBatch.of_prompts(prompts)
        spans = Spans(rows.lengths)
        self._allocate(rows.lengths, max_new_tokens, num_beams)
        cursor = self.cache.cursor
        entries = paddle.to_tensor(np.repeat(cursor.slots * cursor.capacity, rows.lengths) + rows.positions)

        def store_and_attend(number: int, qkv: Tensor, options: AttentionOptions) -> Tensor:
            keys_and_values = qkv[:, stack.heads.query_width :].astype(stack.dtype)
            paddle.scatter_(self.cache.layers[number], entries, keys_and_values)
            return stack.attend_within_rows(qkv, spans, options, self.position_bias)

        last_tokens = spans.offsets[1:] - 1
        row_lengths = np.repeat(rows.lengths, rows.lengths)
        hidden = stack.hidden_states(
            rows.ids, rows.positions, store_and_attend, wanted=last_tokens, row_lengths=row_lengths
        )
        return self.model.logits(hidden)

    def resume(self, prompt: Sequence[int], kept: int, max_new_tokens: int) -> Tensor:
        """The kept keys and values are copied into a cache that has room for this text."""
        stack = self.stack
        earlier = self.cache.layers
        ids = np.array(prompt[kept:], np.int64)
        queries = Spans([len(ids)])
        keys = Spans([len(prompt)])
        self._allocate(keys.lengths, max_new_tokens, num_beams=1)
        entries = paddle.arange(len(prompt), dtype="int64")

        def store_and_attend(number: int, qkv: Tensor, options: AttentionOptions) -> Tensor:
            q, new_kv = qkv.split([stack.heads.query_width, stack.heads.kv_width], axis=1)
            kv = paddle.concat([earlier[number][:kept], new_kv.astype(stack.dtype)])
            paddle.scatter_(self.cache.layers[number], entries, kv)
            return stack.ops.general_attention(q, kv, queries, keys, stack.heads, options, self.position_bias)

        positions = np.arange(kept, len(prompt))
        last_token = np.array([len(ids) - 1])
        row_lengths = np.full(len(ids), len(prompt))
        hidden = stack.hidden_states(ids, positions, store_and_attend, wanted=last_token, row_lengths=row_lengths)
        return self.model.logits(hidden)

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        self.cache.advance(rows)
        if self.replay and len(rows) <= self.replay.most_rows:
            hidden = self._replay_blocks(self.replay, tokens)
        elif self._attempts_left and not paddle.is_grad_enabled():
            hidden = self._record_blocks(tokens)
        else:
            return self._step(tokens)
        return self.model.logits(hidden)

    def _record_blocks(self, tokens: np.ndarray) -> Tensor:
        cursor = self.cache.cursor
        self._recorded_cursor = CacheCursor(cursor.slots.copy(), cursor.positions.copy(), cursor.capacity)
        run = partial(self._blocks, self._recorded_cursor, None)
        arrays = [self._recorded_cursor.slots, self._recorded_cursor.positions]
        recording = Recording(run, self._block_inputs(tokens), arrays)
        try:
            self.replay = recording.replay()
            self._attempts_left = _ATTEMPTS_TO_RECORD
        except NotReplayable:
            self.replay = None
            self._attempts_left -= 1
        return recording.result

    def _replay_blocks(self, replay: Replay, tokens: np.ndarray) -> Tensor:
        cursor = self.cache.cursor
        rows = len(tokens)
        self._recorded_cursor.slots[:rows] = cursor.slots
        self._recorded_cursor.positions[:rows] = checked_indices(cursor.positions, rows, cursor.capacity)
        return replay(*self._block_inputs(tokens))


class FastSeq2SeqDecoder(_CachedDecoder):
    """An encoder-decoder. The prompts are the sources, and each text follows `start_id`.

    All beams of a source attend to one copy of its keys and values.
    """

    def __init__(self, model: DecodingModel, start_id: int) -> None:
        super().__init__(model)
        self.start_id = start_id

    def start(self, prompts: Prompts, max_new_tokens: int, num_beams: int = 1) -> Tensor:
        encoder = self.model.encoder
        assert encoder is not None, "the model is no encoder-decoder"
        sources = UnpaddedBatch.of_prompts(prompts)
        self.open_prompts = np.arange(len(prompts))
        self.source_spans = Spans(sources.lengths)
        encoded = encoder.hidden_states(sources.ids, sources.positions, self.source_spans)
        self.source_keys_and_values = self.stack.cross_keys_and_values(encoded)
        ones = np.ones_like(sources.lengths)
        self._allocate(ones, max_new_tokens, num_beams)
        return self._step(np.full_like(ones, self.start_id), self._memory(rows_per_source=ones))

    def advance(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        self.cache.advance(rows)
        open_prompts, rows_per_source = np.unique(self.cache.prompt_of_rows, return_counts=True)
        if len(open_prompts) < len(self.open_prompts):
            self._keep_sources(open_prompts)
        return self._step(tokens, self._memory(rows_per_source))

    def _keep_sources(self, open_prompts: np.ndarray) -> None:
        """Drops the keys and values of the sources whose texts have all ended."""
        spans = self.source_spans
        kept = np.isin(self.open_prompts, open_prompts)
        kept_tokens = np.flatnonzero(np.repeat(kept, spans.lengths))
        self.source_keys_and_values = pick_rows(self.source_keys_and_values, kept_tokens, spans.tokens)
        self.source_spans = Spans(spans.lengths[kept])
        self.open_prompts = open_prompts

    def _memory(self, rows_per_source: np.ndarray) -> EncoderMemory:
        return EncoderMemory(self.source_spans, Spans(rows_per_source), keys_and_values=self.source_keys_and_values)
