"""Runs a stack of Transformer blocks over unpadded tokens, through the kernels. T5 and BART are two such each."""
# MIGRATE: use runners.fast_model, runners.transformer and runners.choice

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels
from paddle_trainers.kernels.operands import Attending, Heads, Projection, Spans, token_flops

Tensor: TypeAlias = paddle.Tensor
# The residual stream and what is still to be added to it, which the next norm does as it goes.
State = tuple[Tensor, Tensor | None]
_SEEDS_PER_BLOCK = 6


class Norm(NamedTuple):
    """LayerNorm, or RMSNorm if there is no bias."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float

    def __call__(self, ops: Kernels, x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.bias is None:
            return ops.add_rms_norm(x, update, self.weight, self.epsilon)
        return ops.add_layer_norm(x, update, self.weight, self.bias, self.epsilon)


class Sublayer(NamedTuple):
    """`inner` is q, k and v, or the feed-forward's first layer: one, or a gate and a second one.

    `inner_dropout` falls on the attention weights or the activation, and `dropout` on the sublayer's output.
    """

    norm: Norm
    inner: list[Projection]
    out: list[Projection]
    inner_dropout: float
    dropout: float
    adapt: Callable[..., Tensor] | None = None  # from the input, the output and any closing norm, a new output


class Block(NamedTuple):
    own: Sublayer
    cross: Sublayer | None
    feed: Sublayer


# Given a block's number, the normed tokens and a dropout seed, returns the attention's output before its projection.
Attend = Callable[[int, Tensor, int], Tensor]


@dataclass
class Stack:
    """With `norm_first`, a sublayer f gives x + f(norm(x)) and `norm` ends the stack (T5). Without, it gives
    norm(x + f(x)) and `norm` follows the embedding (BART). Dropout rates are 0 for a model in evaluation mode.
    """

    ops: Kernels
    blocks: list[Block]
    heads: Heads
    scale: float  # of the attention scores
    causal: bool
    activation: str
    norm: Norm
    norm_first: bool
    dropout: float
    embed: Callable[[np.ndarray, np.ndarray], Tensor]  # from ids and positions
    position_bias: Callable[[int], Tensor | None] = lambda reach: None  # [heads, 2 x reach + 1]
    adapter_flops: int = 0  # for a token

    def _dropped(self, x: Tensor, rate: float, seed: int) -> Tensor:
        return self.ops.dropout(x, rate, seed) if rate else x

    def _sublayer(
        self, layer: Sublayer, mix: Callable[[Tensor, int], Tensor], state: State, seeds: Iterator[int]
    ) -> State:
        x, inputs = layer.norm(self.ops, *state) if self.norm_first else (state[0], state[0])
        update = self._dropped(self.ops.linear(mix(inputs, next(seeds)), layer.out), layer.dropout, next(seeds))
        if layer.adapt:
            update = layer.adapt(x, update, None if self.norm_first else lambda *pair: layer.norm(self.ops, *pair)[1])
        return (x, update) if self.norm_first else (layer.norm(self.ops, x, update)[1], None)

    def _feed(self, layer: Sublayer, x: Tensor, seed: int) -> Tensor:
        ops, wide = self.ops, self.ops.linear(x, layer.inner)
        if len(layer.inner) == 1:
            active = ops.activate(wide, self.activation)
        else:
            active = ops.swiglu(wide) if self.activation == "silu" else ops.gated(wide, self.activation)
        return self._dropped(active, layer.inner_dropout, seed)

    def block(self, number: int, own: Attend, cross: Attend | None, seeds: list[int], state: State) -> State:
        block, draws = self.blocks[number], iter(seeds)
        state = self._sublayer(block.own, partial(own, number), state, draws)
        if block.cross and cross:
            state = self._sublayer(block.cross, partial(cross, number), state, draws)
        return self._sublayer(block.feed, partial(self._feed, block.feed), state, draws)

    def run(self, ids: np.ndarray, positions: np.ndarray, block: Callable[[int, list[int], State], State]) -> Tensor:
        """The final hidden states, where `block` runs the block of a given number with the given dropout seeds."""
        *seeds, (first, last, *_) = np.random.randint(2**31, size=(len(self.blocks) + 1, _SEEDS_PER_BLOCK)).tolist()
        x = self.embed(ids, positions)
        x = x if self.norm_first else self.norm(self.ops, x, None)[1]
        state: State = self._dropped(x, self.dropout, first), None
        for number, own_seeds in enumerate(seeds):
            state = block(number, own_seeds, state)
        return self._dropped(self.norm(self.ops, *state)[1], self.dropout, last) if self.norm_first else state[0]

    def keys_and_values(self, layer: Sublayer, source: Tensor) -> Tensor:
        return self.ops.linear(source, layer.inner[1:])

    def attend(
        self,
        layer: Sublayer,
        x: Tensor,
        kv: Tensor,
        spans: tuple[Spans, Spans],
        seed: int,
        causal: bool = False,
        bias: Tensor | None = None,
    ) -> Tensor:
        """From the tokens `x` to `kv`, whose rows `spans` give in that order."""
        options = Attending(self.scale, causal, layer.inner_dropout, seed)
        return self.ops.general_attention(self.ops.linear(x, layer.inner[:1]), kv, *spans, self.heads, options, bias)

    def hidden(
        self,
        ids: np.ndarray,
        positions: np.ndarray,
        spans: Spans,
        memory: tuple[Tensor, Spans] | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """The final hidden states of whole rows. A decoder's rows attend to those of `memory`, one to one."""

        def block(number: int, seeds: list[int], state: State, bias: Tensor | None, source: Tensor | None) -> State:
            layers = self.blocks[number]

            def own(_: int, x: Tensor, seed: int) -> Tensor:
                kv = self.keys_and_values(layers.own, x)
                return self.attend(layers.own, x, kv, (spans, spans), seed, causal=self.causal, bias=bias)

            def cross(_: int, x: Tensor, seed: int) -> Tensor:
                assert layers.cross and memory and source is not None
                kv = self.keys_and_values(layers.cross, source)
                return self.attend(layers.cross, x, kv, (spans, memory[1]), seed)

            return self.block(number, own, cross, seeds, state)

        shared = self.position_bias(int(spans.lengths.max())), memory[0] if memory else None
        run = partial(_recomputed, block) if recompute else block
        return self.run(ids, positions, lambda number, seeds, state: run(number, seeds, state, *shared))

    def training_flops(self, spans: Spans, sources: Spans | None = None) -> int:
        """Of the matrix products, counted as for a Llama."""
        pairs = Attending(self.scale, self.causal).pairs(spans, spans)
        pairs += Attending(self.scale).pairs(spans, sources) if sources else 0
        total = 12 * len(self.blocks) * self.heads.query_width * pairs + self.adapter_flops * spans.tokens
        for own, cross, feed in self.blocks:
            total += spans.tokens * token_flops([*own.inner, *own.out, *feed.inner, *feed.out])
            if cross and sources:
                total += spans.tokens * token_flops([cross.inner[0], *cross.out])
                total += sources.tokens * token_flops(cross.inner[1:])
        return total


def _recomputed(
    block: Callable[..., State], number: int, seeds: list[int], state: State, *shared: Tensor | None
) -> State:
    """Keeps the block's input alone, and runs the block again in the backward pass."""
    from paddle.distributed.fleet.utils import recompute

    def run(x: Tensor, *shared: Tensor | None) -> Tensor:
        x, update = block(number, seeds, (x, None), *shared)
        return x if update is None else x + update

    state[0].stop_gradient = False  # or no gradient would reach the blocks above a frozen embedding
    return recompute(run, state[0], *shared, preserve_rng_state=not state[0].place.is_cpu_place()), None
