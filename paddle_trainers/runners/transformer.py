"""The fast path's one Transformer. It runs a model's own parameters through the kernels, as its family describes them.

Activations are [tokens, width]: the rows lie end to end, without padding. The residual stream travels as a pair
(x, update) that stands for x + update, because the next norm can add the two as it goes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from paddle_trainers.adapters.context import AdapterContext
from paddle_trainers.adapters.sites import ATTENTION, FEED_FORWARD, site_name
from paddle_trainers.framework import paddle

# isort: split
from paddle.distributed.fleet.utils import recompute as paddle_recompute

from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.operands import AttentionHeads, AttentionOptions, Spans, causal_pairs
from paddle_trainers.kernels.projection import activation_dtype, compute_dtype, token_flops
from paddle_trainers.models.block import AttentionSpec, MLPSpec, NormSpec, RotaryTables, StackSpec
from paddle_trainers.models.rope import Rope
from paddle_trainers.runners.dropout_seeds import BlockSeeds, SeedSource
from paddle_trainers.runners.positions import RotaryAngles, relative_bias, rotary_angles

Tensor: TypeAlias = paddle.Tensor
Residual: TypeAlias = tuple[Tensor, Tensor | None]
# Self-attention that the caller does, over a cache or across ranks: from a block's number, the tokens' queries,
# keys and values side by side, and the block's options, to the attention's output.
Attend: TypeAlias = Callable[[int, Tensor, AttentionOptions], Tensor]
Angles: TypeAlias = dict[Rope | RotaryTables, RotaryAngles]


class EncoderMemory(NamedTuple):
    """What a decoder's cross-attention reads. Row i of `target_spans` attends to row i of `source_spans`."""

    source_spans: Spans
    target_spans: Spans
    states: Tensor | None = None  # the encoder's output
    keys_and_values: list[Tensor] | None = None  # each block's, in place of `states`, when they are kept between passes


@dataclass
class _SharedInputs:
    """What all the blocks of a pass read."""

    attention: Spans | Attend
    joined_qkv: bool  # one product makes the queries, keys and values; otherwise the queries have their own
    angles: Angles
    position_bias: Tensor | None
    memory: EncoderMemory | None


class TransformerStack:
    """An encoder or a decoder, as the model is now: make one for each batch, or for each run of generation.

    `dtype` is that of mixed precision, if any. `first_layer` is the first block's number in the names of adapter sites.
    """

    def __init__(self, spec: StackSpec, dtype: str | None = None, first_layer: int = 0) -> None:
        self.spec = spec
        self.dtype = activation_dtype(dtype) if dtype else compute_dtype(spec.embedding.tokens)
        self.ops = kernels_for(dtype or self.dtype)
        self.heads = AttentionHeads(spec.num_heads, spec.num_kv_heads, spec.head_dim)
        self.scale = spec.head_dim**-0.5 if spec.attention_scale is None else spec.attention_scale
        self.first_layer = first_layer
        self.adapters: AdapterContext | None = None
        self._seed_source = SeedSource(spec)

    def hidden_states(
        self,
        ids: np.ndarray,
        positions: np.ndarray,
        attention: Spans | Attend,
        *,
        memory: EncoderMemory | None = None,
        wanted: np.ndarray | None = None,
        row_lengths: np.ndarray | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """`embed`, then `forward`."""
        x = self.embed(ids, positions)
        return self.forward(
            x, positions, attention, memory=memory, wanted=wanted, row_lengths=row_lengths, recompute=recompute
        )

    def embed(self, ids: np.ndarray, positions: np.ndarray | Tensor, token_types: np.ndarray | None = None) -> Tensor:
        """The input of `forward`, which applies the embedding's dropout."""
        spec = self.spec.embedding
        x = self.ops.embedding(spec.tokens, paddle.to_tensor(ids))
        if spec.epilogue:
            x = spec.epilogue(ids, x)
        if spec.scale != 1:
            x = x * spec.scale
        if spec.token_types is not None:
            token_types = np.zeros_like(ids) if token_types is None else token_types
            x = x + self.ops.embedding(spec.token_types, paddle.to_tensor(token_types))
        if spec.positions is not None:
            index = paddle.to_tensor(positions) if isinstance(positions, np.ndarray) else positions
            x = x + self.ops.embedding(spec.positions, index + spec.position_offset)
        return self._norm_of_sum(spec.norm, x, None)

    def forward(
        self,
        x: Tensor,
        positions: np.ndarray,
        attention: Spans | Attend,
        *,
        memory: EncoderMemory | None = None,
        wanted: np.ndarray | None = None,
        row_lengths: np.ndarray | None = None,
        angles: Angles | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """The final hidden states of the embedded tokens `x`.

        `attention` gives the rows within which the tokens see each other, or does the self-attention itself. In that
        case `row_lengths` has the length of each token's row, unless each is the last of its own. With `wanted`, only
        these tokens go on after the last attention; an encoder takes one of each row. With `recompute`, a block keeps
        only its input, and runs again in the backward pass. `angles` are the tokens' `rotary_angles`, if known.
        """
        spec = self.spec
        seeds = self._seed_source.draw()
        shared = self._shared_inputs(positions, row_lengths, angles, attention, memory, all_tokens=wanted is None)
        run_block = self._recomputed_block if recompute else self._block
        last = len(spec.blocks) - 1

        if spec.embedding.dropout:
            x = self.ops.dropout(x, spec.embedding.dropout, seeds.embedding)
        update = None
        for number, block_seeds in enumerate(seeds.blocks):
            kept = paddle.to_tensor(wanted) if wanted is not None and number == last else None
            x, update = run_block(number, x, update, shared, block_seeds, kept)
        x = self._norm_of_sum(spec.final_norm, x, update)
        if spec.final_dropout:
            x = self.ops.dropout(x, spec.final_dropout, seeds.final)
        return x

    def _block(
        self,
        number: int,
        x: Tensor,
        update: Tensor | None,
        shared: _SharedInputs,
        seeds: BlockSeeds,
        kept: Tensor | None,
    ) -> Residual:
        """Self-attention, then cross-attention if there is any, then the MLP. Returns only the `kept` tokens."""
        block = self.spec.blocks[number]
        norm_first = self.spec.norm_first

        x, hidden = self._norm(block.attention.norm, x, update) if norm_first else (x, x)
        x, hidden = self._self_attention(number, x, hidden, shared, seeds.attention_weights, kept)
        x, update = self._end_sublayer(block.attention, x, hidden, seeds.attention_output, number, ATTENTION)

        if block.cross_attention and shared.memory:
            x, hidden = self._norm(block.cross_attention.norm, x, update) if norm_first else (x, x)
            hidden = self._cross_attention(number, block.cross_attention, hidden, shared.memory, seeds.cross_weights)
            x, update = self._end_sublayer(block.cross_attention, x, hidden, seeds.cross_output, number, None)

        x, hidden = self._norm(block.mlp.norm, x, update) if norm_first else (x, x)
        hidden = self._mlp_activation(block.mlp, hidden, seeds.mlp_activation)
        return self._end_sublayer(block.mlp, x, hidden, seeds.mlp_output, number, FEED_FORWARD)

    def _norm(self, norm: NormSpec | None, x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """x + update, and its norm if there is one."""
        if norm is None:
            total = x if update is None else self.ops.scaled_sum(update, 1.0, x)
            return total, total
        if norm.bias is None:
            return self.ops.add_rms_norm(x, update, norm.weight, norm.epsilon, norm.offset)
        return self.ops.add_layer_norm(x, update, norm.weight, norm.bias, norm.epsilon)

    def _norm_of_sum(self, norm: NormSpec | None, x: Tensor, update: Tensor | None) -> Tensor:
        _, normed = self._norm(norm, x, update)
        return normed

    def _self_attention(
        self, number: int, x: Tensor, hidden: Tensor, shared: _SharedInputs, seed: int, kept: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The residual stream `x` and the attention's output over `hidden`, both at the `kept` tokens."""
        ops = self.ops
        spec = self.spec.blocks[number].attention
        attention = shared.attention
        options = AttentionOptions(
            self.scale, self.spec.causal, spec.weights_dropout, seed, spec.window, self.spec.attention_cap
        )

        if isinstance(attention, Spans) and not shared.joined_qkv:
            kv = ops.project(hidden, spec.qkv[1:])
            query_spans = attention
            if kept is not None:
                x = paddle.gather(x, kept)
                hidden = paddle.gather(hidden, kept) if self.spec.norm_first else x
                query_spans = Spans(np.ones_like(attention.lengths))
            q = ops.project(hidden, spec.qkv[:1])
            return x, ops.general_attention(q, kv, query_spans, attention, self.heads, options, shared.position_bias)

        qkv = ops.project(hidden, spec.qkv)
        if spec.q_norm and spec.k_norm:
            norm = spec.q_norm
            qkv = ops.qk_norm(qkv, norm.weight, spec.k_norm.weight, self.heads, norm.epsilon, norm.offset)
        if spec.rotary:
            cos, sin, interleaved = shared.angles[spec.rotary]
            qkv = ops.rotary(qkv, cos, sin, self.heads, interleaved)
        if isinstance(attention, Spans):
            hidden = self.attend_within_rows(qkv, attention, options, shared.position_bias)
        else:
            hidden = attention(number, qkv, options)
        if kept is None:
            return x, hidden
        return paddle.gather(x, kept), paddle.gather(hidden, kept)

    def attend_within_rows(
        self, qkv: Tensor, spans: Spans, options: AttentionOptions, position_bias: Tensor | None
    ) -> Tensor:
        """Self-attention from the tokens' queries, keys and values side by side."""
        if position_bias is None:
            return self.ops.attention(qkv, spans, self.heads, options)
        q, kv = qkv.split([self.heads.query_width, self.heads.kv_width], axis=1)
        return self.ops.general_attention(q, kv, spans, spans, self.heads, options, position_bias)

    def _cross_attention(
        self, number: int, spec: AttentionSpec, hidden: Tensor, memory: EncoderMemory, seed: int
    ) -> Tensor:
        ops = self.ops
        kv = memory.keys_and_values[number] if memory.keys_and_values else ops.project(memory.states, spec.qkv[1:])
        q = ops.project(hidden, spec.qkv[:1])
        options = AttentionOptions(self.scale, False, spec.weights_dropout, seed)
        return ops.general_attention(q, kv, memory.target_spans, memory.source_spans, self.heads, options)

    def _mlp_activation(self, spec: MLPSpec, hidden: Tensor, seed: int) -> Tensor:
        ops = self.ops
        hidden = ops.project(hidden, spec.inputs)
        if hidden.shape[1] == spec.output.in_features:
            hidden = ops.activate(hidden, spec.activation)
        elif spec.activation == "silu":
            hidden = ops.swiglu(hidden)
        else:
            hidden = ops.gated(hidden, spec.activation)
        if spec.activation_dropout:
            hidden = ops.dropout(hidden, spec.activation_dropout, seed)
        return hidden

    def _end_sublayer(
        self, spec: AttentionSpec | MLPSpec, x: Tensor, hidden: Tensor, seed: int, number: int, site: str | None
    ) -> Residual:
        """The output projection with its norm and dropout, the adapters at this `site`, and any norm of the sum."""
        norm_first = self.spec.norm_first
        update = self.ops.project(hidden, [spec.output])
        if spec.output_norm:
            update = self._norm_of_sum(spec.output_norm, update, None)
        if spec.output_dropout:
            update = self.ops.dropout(update, spec.output_dropout, seed)
        if self.spec.residual_scale != 1:
            update = self.ops.scaled_sum(update, self.spec.residual_scale)
        if self.adapters and site:
            closing_norm = None if norm_first else partial(self._norm_of_sum, spec.norm)
            update = self.adapters(site_name(self.first_layer + number, site), x, update, closing_norm)
        if norm_first:
            return x, update
        return self._norm_of_sum(spec.norm, x, update), None

    def _recomputed_block(
        self,
        number: int,
        x: Tensor,
        update: Tensor | None,
        shared: _SharedInputs,
        seeds: BlockSeeds,
        kept: Tensor | None,
    ) -> Residual:
        """Paddle gives gradients only to the arguments of what it recomputes, so the shared tensors are passed too."""

        def run(x: Tensor, position_bias: Tensor | None, encoder_states: Tensor | None) -> Tensor:
            memory = shared.memory._replace(states=encoder_states) if shared.memory else None
            detached = replace(shared, position_bias=position_bias, memory=memory)
            return _summed(*self._block(number, x, None, detached, seeds, kept))

        x = _summed(x, update)
        x.stop_gradient = False  # or no gradient would reach the blocks above a frozen embedding
        encoder_states = shared.memory.states if shared.memory else None
        on_cpu = x.place.is_cpu_place()  # where the seeds alone decide the dropout
        return paddle_recompute(run, x, shared.position_bias, encoder_states, preserve_rng_state=not on_cpu), None

    def _shared_inputs(
        self,
        positions: np.ndarray,
        row_lengths: np.ndarray | None,
        angles: Angles | None,
        attention: Spans | Attend,
        memory: EncoderMemory | None,
        all_tokens: bool,
    ) -> _SharedInputs:
        spec = self.spec
        position_bias = None
        if isinstance(attention, Spans):
            position_bias = self.position_bias(int(attention.lengths.max()))
            row_lengths = np.repeat(positions[attention.offsets[1:] - 1] + 1, attention.lengths)
        elif row_lengths is None:
            row_lengths = positions + 1
        if angles is None:
            angles = self.rotary_angles(positions, row_lengths)

        first = spec.blocks[0].attention
        # A query that is picked out before the attention has lost its place in its row.
        needs_places = spec.causal or position_bias is not None
        joined_qkv = bool(angles or first.q_norm) or len(first.qkv) == 1 or (needs_places and not all_tokens)
        return _SharedInputs(attention, joined_qkv, angles, position_bias, memory)

    def rotary_angles(self, positions: np.ndarray, row_lengths: np.ndarray) -> Angles:
        """For each kind of rotation that the blocks have. `row_lengths` has the length of each token's row."""
        rotaries = {block.attention.rotary for block in self.spec.blocks}
        return {each: rotary_angles(each, positions, row_lengths, self.spec.head_dim) for each in rotaries if each}

    def position_bias(self, reach: int) -> Tensor | None:
        """The bias of the self-attention scores for distances up to `reach`, if the stack has one."""
        if self.spec.relative_bias is None:
            return None
        return relative_bias(self.spec.relative_bias, reach, causal=self.spec.causal)

    def cross_keys_and_values(self, encoder_states: Tensor) -> list[Tensor]:
        """Each block's, for an `EncoderMemory` that many passes read."""
        attentions = [block.cross_attention for block in self.spec.blocks if block.cross_attention]
        return [self.ops.project(encoder_states, attention.qkv[1:]) for attention in attentions]

    def training_flops(self, lengths: np.ndarray, source_lengths: np.ndarray | None = None) -> int:
        """Of the matrix products, forward and backward, on rows of these lengths that read sources of those."""
        blocks = self.spec.blocks
        on_tokens = []
        on_sources = []
        for block in blocks:
            on_tokens += [*block.attention.qkv, block.attention.output, *block.mlp.inputs, block.mlp.output]
            if block.cross_attention:
                on_tokens += [block.cross_attention.qkv[0], block.cross_attention.output]
                on_sources += block.cross_attention.qkv[1:]
        per_token = token_flops(on_tokens)
        if self.adapters:
            numbers = range(self.first_layer, self.first_layer + len(blocks))
            sites = tuple(site_name(number, site) for number in numbers for site in (ATTENTION, FEED_FORWARD))
            per_token += self.adapters.training_flops(sites)
        flops = per_token * int(lengths.sum())

        # Attention takes 12 FLOPs for each pair of a query and a key that it sees, and each unit of width.
        if self.spec.causal:
            pairs = sum(causal_pairs(lengths, block.attention.window) for block in blocks)
        else:
            pairs = len(blocks) * int((lengths**2).sum())
        if source_lengths is not None:
            flops += token_flops(on_sources) * int(source_lengths.sum())
            pairs += len(blocks) * int((lengths * source_lengths).sum())
        return flops + 12 * self.heads.query_width * pairs


def _summed(x: Tensor, update: Tensor | None) -> Tensor:
    return x if update is None else x + update
