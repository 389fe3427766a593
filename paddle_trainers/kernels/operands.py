"""Descriptions of what the kernels work on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from paddle_trainers.framework import paddle

ACTIVATIONS = ("silu", "relu", "gelu", "gelu_tanh")


class LowRank(NamedTuple):
    """The term `scale` x dropout(x) a b that LoRA adds. `seed` decides the dropout mask."""

    a: paddle.Tensor
    b: paddle.Tensor
    scale: float
    dropout: float = 0.0
    seed: int = 0


class Projection(NamedTuple):
    """x W + bias, with W stored as [in, out], or as [out, in] when `transposed`."""

    weight: paddle.Tensor
    transposed: bool = False
    lora: LowRank | None = None
    bias: paddle.Tensor | None = None

    @property
    def width(self) -> int:
        return self.weight.shape[0 if self.transposed else 1]

    def tensors(self) -> list[paddle.Tensor]:
        return [self.weight, *(self.lora[:2] if self.lora else ()), *(() if self.bias is None else (self.bias,))]


def token_flops(projections: Sequence[Projection]) -> int:
    """To train on one token: 2 FLOPs a weight forward, 2 backward, and 2 more if the weight is trained."""
    tensors = (tensor for projection in projections for tensor in projection.tensors())
    return sum(int(tensor.size) * (4 if tensor.stop_gradient else 6) for tensor in tensors)


class Heads(NamedTuple):
    """A token's `qkv` row holds `queries` query heads, then `groups` key heads, then `groups` value heads."""

    queries: int
    groups: int
    size: int

    @property
    def query_width(self) -> int:
        return self.queries * self.size

    @property
    def cache_width(self) -> int:
        return 2 * self.groups * self.size

    @property
    def width(self) -> int:
        return self.query_width + self.cache_width

    def split(self, qkv: paddle.Tensor) -> list[paddle.Tensor]:
        """Queries, keys and values, each [tokens, heads, size]."""
        return qkv.reshape([qkv.shape[0], -1, self.size]).split([self.queries, self.groups, self.groups], axis=1)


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


class Attending(NamedTuple):
    """When `causal`, a row's queries stand at the last positions of its keys. `seed` decides the dropout mask."""

    scale: float
    causal: bool = False
    dropout: float = 0.0
    seed: int = 0

    def pairs(self, queries: Spans, keys: Spans) -> int:
        """How many pairs there are of a query and a key that it sees."""
        asking, asked = queries.lengths, keys.lengths
        if len(asking) != len(asked) or (self.causal and (asking > asked).any()):
            raise ValueError(f"Rows of {asking} queries cannot attend to rows of {asked} keys.")
        return int((asking * asked - self.causal * asking * (asking - 1) // 2).sum())


@dataclass(frozen=True)
class Cursor:
    """Where each row's new token goes in a cache of [slots x capacity, cache_width]: int64 arrays, one entry a row."""

    slots: np.ndarray
    positions: np.ndarray
    capacity: int


class TokenLosses(NamedTuple):
    """For each token: the objective, the negative log-likelihood, the argmax, and the gradient if it was asked for."""

    objective: paddle.Tensor
    nll: paddle.Tensor
    best: paddle.Tensor
    gradient: paddle.Tensor | None


class AdamState(NamedTuple):
    parameter: paddle.Tensor
    gradient: paddle.Tensor
    first: paddle.Tensor
    second: paddle.Tensor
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
