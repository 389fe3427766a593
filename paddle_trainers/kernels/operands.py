"""What the ops take and return besides tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from paddle_trainers.framework import paddle

ACTIVATIONS = ("silu", "relu", "gelu", "gelu_tanh")


class AttentionHeads(NamedTuple):
    """A token's `qkv` row holds `num_heads` query heads, then `num_kv_heads` key heads, then as many value heads."""

    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim

    def split(self, qkv: paddle.Tensor) -> list[paddle.Tensor]:
        """Queries, keys and values, each [tokens, heads, head_dim]."""
        by_head = qkv.reshape([qkv.shape[0], -1, self.head_dim])
        return by_head.split([self.num_heads, self.num_kv_heads, self.num_kv_heads], axis=1)


class Spans:
    """Where the rows lie among tokens laid end to end: row i is `offsets[i]` to `offsets[i + 1]`."""

    def __init__(self, lengths: Sequence[int] | np.ndarray) -> None:
        self.lengths = np.array(lengths, dtype=np.int64)
        if self.lengths.ndim != 1 or not len(self.lengths) or self.lengths.min() < 1:
            raise ValueError(f"Every row needs at least one token, but the lengths are {self.lengths}.")
        self.offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        self.tokens = int(self.offsets[-1])

    @cached_property
    def device_offsets(self) -> paddle.Tensor:
        return paddle.to_tensor(self.offsets, dtype="int32")


class AttentionOptions(NamedTuple):
    """When `causal`, a row's queries stand at the last positions of its keys. `seed` decides the dropout mask."""

    scale: float
    causal: bool = False
    dropout: float = 0.0
    seed: int = 0
    window: int | None = None  # a causal query sees only this many keys, its own included
    cap: float | None = None  # a score s becomes cap x tanh(s / cap)

    def pairs(self, queries: Spans, keys: Spans) -> int:
        """How many pairs there are of a query and a key that it sees."""
        query_counts = queries.lengths
        key_counts = keys.lengths
        if len(query_counts) != len(key_counts) or (self.causal and (query_counts > key_counts).any()):
            raise ValueError(f"Rows of {query_counts} queries cannot attend to rows of {key_counts} keys.")
        if self.window is not None and (self.window < 1 or not self.causal):
            raise ValueError(f"A window of {self.window} keys needs causal attention, and at least one key.")
        if not self.causal:
            return int((query_counts * key_counts).sum())
        return causal_pairs(key_counts, self.window) - causal_pairs(key_counts - query_counts, self.window)


def causal_pairs(lengths: np.ndarray, window: int | None) -> int:
    """How many pairs of a query and a key there are in causal self-attention within rows of these lengths."""
    rising = lengths if window is None else np.minimum(lengths, window)
    return int((rising * (rising + 1) // 2 + (lengths - rising) * rising).sum())


class CacheView(NamedTuple):
    """The keys that each row's new token may see, as [rows, keys] on the device. The last is the token's own."""

    entries: paddle.Tensor  # in the cache. Before its start a row repeats its first, so nothing unwritten is read.
    mask: paddle.Tensor  # 0, or minus infinity for those repeats


@dataclass(frozen=True)
class CacheCursor:
    """Where each row's new token goes in a KV cache of [slots x capacity, kv_width]. A slot holds one sequence.

    `slots` and `positions` are int64 arrays with an entry a row.
    """

    slots: np.ndarray
    positions: np.ndarray
    capacity: int
    _views: dict[int, CacheView] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def on_device(self) -> list[paddle.Tensor]:
        """The positions, and the new tokens' entries in the cache. One upload serves all layers."""
        return paddle.to_tensor(np.stack([self.positions, self.slots * self.capacity + self.positions])).unbind()

    def view(self, window: int | None) -> CacheView:
        """Made on the device, once for all the layers that have this window."""
        key_count = min(int(self.positions.max()) + 1, window or self.capacity)
        if key_count not in self._views:
            positions, entries = (column.unsqueeze(1) for column in self.on_device)
            ages = paddle.arange(key_count - 1, -1, -1, dtype="int64")
            is_written = (ages <= positions).astype("float32")
            self._views[key_count] = CacheView(entries - paddle.minimum(ages, positions), is_written.log())
        return self._views[key_count]


class TokenLosses(NamedTuple):
    """For each token: the objective, the negative log-likelihood, the argmax, and the gradient if it was asked for."""

    objective: paddle.Tensor
    nll: paddle.Tensor
    best: paddle.Tensor
    gradient: paddle.Tensor | None


class AdamState(NamedTuple):
    """One parameter's tensors, in the order in which adamw.cc reads them."""

    parameter: paddle.Tensor
    gradient: paddle.Tensor
    moment1: paddle.Tensor
    moment2: paddle.Tensor
    beta1_power: paddle.Tensor
    beta2_power: paddle.Tensor


class AdamStep(NamedTuple):
    """One update's settings. `rates` and `decays` have an entry a parameter; `clip` multiplies every gradient."""

    rates: Sequence[float]
    decays: Sequence[float]
    beta1: float
    beta2: float
    epsilon: float
    clip: float
