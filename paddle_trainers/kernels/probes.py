"""Runs an operation on a seeded input, so that two implementations of it can be compared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import (
    ACTIVATIONS,
    AdamState,
    AdamStep,
    Attending,
    Cursor,
    Heads,
    LowRank,
    Projection,
    Spans,
)

Tensor: TypeAlias = paddle.Tensor
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Sizes:
    lengths: tuple[int, ...] = (1, 53, 17)
    width: int = 72
    columns: tuple[int, ...] = (80, 19)
    heads: Heads = Heads(4, 2, 32)
    rank: int = 3


class _Probe:
    """One method a slot, which returns its outputs. Inputs made by `leaf` have their gradients compared too."""

    def __init__(self, sizes: Sizes, dtype: str) -> None:
        self.sizes, self.dtype, self.spans = sizes, dtype, Spans(sizes.lengths)
        self.rows, self.random = self.spans.tokens, np.random.default_rng(0)
        self.leaves: list[Tensor] = []

    def constant(self, *shape: int) -> Tensor:
        return paddle.to_tensor(self.random.standard_normal(shape, dtype=np.float32)).astype(self.dtype)

    def leaf(self, *shape: int) -> Tensor:
        self.leaves.append(self.constant(*shape))
        self.leaves[-1].stop_gradient = False
        return self.leaves[-1]

    def ids(self, bound: int) -> Tensor:
        return paddle.to_tensor(self.random.integers(bound, size=self.rows))

    def embedding(self, op: Any) -> list[Tensor]:
        return [op(self.leaf(self.sizes.columns[0], self.sizes.width), self.ids(self.sizes.columns[0]))]

    def linear(self, op: Any) -> list[Tensor]:
        width, rank, projections = self.sizes.width, self.sizes.rank, []
        for columns in self.sizes.columns:
            projections += [Projection(self.leaf(width, columns), bias=self.leaf(columns))]
            projections += [Projection(self.leaf(columns, width), True)]
            for rate in (0.0, 0.25):
                lora = LowRank(self.leaf(width, rank), self.leaf(rank, columns), 0.5, rate, seed=columns)
                projections.append(Projection(self.constant(width, columns), lora=lora))
        return [op(self.leaf(self.rows, width), projections), op(self.constant(3, width), projections)]

    def add_rms_norm(self, op: Any) -> list[Tensor]:
        x, update = (self.leaf(self.rows, self.sizes.width) for _ in range(2))
        weight = self.leaf(self.sizes.width)
        return [*op(x, update, weight, 1e-2), op(x, None, weight, 1e-2)[1]]

    def swiglu(self, op: Any) -> list[Tensor]:
        return [op(self.leaf(self.rows, 2 * self.sizes.width) * 4)]

    def add_layer_norm(self, op: Any) -> list[Tensor]:
        x, update = (self.leaf(self.rows, self.sizes.width) + 1 for _ in range(2))
        weight, bias = (self.leaf(self.sizes.width) for _ in range(2))
        frozen = op(x, None, weight.detach(), bias.detach(), 1e-3)[1]
        return [*op(x, update, weight, bias, 1e-3), op(x, None, weight, bias, 1e-3)[1], frozen]

    def activate(self, op: Any) -> list[Tensor]:
        return [op(self.leaf(self.rows, 2 * self.sizes.width) * 3, kind) for kind in ACTIVATIONS]

    gated = activate

    def dropout(self, op: Any) -> list[Tensor]:
        return [op(self.leaf(self.rows, self.sizes.width), 0.3, 12345)]

    def general_attention(self, op: Any) -> list[Tensor]:
        heads, keys = self.sizes.heads, Spans(self.spans.lengths + np.arange(len(self.sizes.lengths)) * 7)
        q, kv = self.leaf(self.rows, heads.query_width), self.leaf(keys.tokens, heads.cache_width)
        cases = [(Attending(0.2, causal, 0.3, 7), self.leaf(heads.queries, 21)) for causal in (False, True)]
        return [op(q, kv, self.spans, keys, heads, *case) for case in [*cases, (Attending(0.1), None)]]

    def rotary(self, op: Any) -> list[Tensor]:
        heads = self.sizes.heads
        angles = self.constant(self.rows, heads.size // 2).astype("float32")
        return [op(self.leaf(self.rows, heads.width), angles.cos(), angles.sin(), heads)]

    def attention(self, op: Any) -> list[Tensor]:
        return [op(self.leaf(self.rows, self.sizes.heads.width), self.spans, self.sizes.heads)]

    def cached_attention(self, op: Any) -> list[Tensor]:
        heads, rows, capacity = self.sizes.heads, len(self.sizes.lengths), max(self.sizes.lengths)
        cache = self.constant((rows + 1) * capacity, heads.cache_width)
        cursor = Cursor(np.arange(rows, 0, -1), self.spans.lengths - 1, capacity)
        cases = [(), (0.3, self.constant(heads.queries, 21))]
        return [*(op(self.constant(rows, heads.width), cache, cursor, heads, *case) for case in cases), cache]

    def cross_entropy(self, op: Any) -> list[Tensor]:
        classes = sum(self.sizes.columns)
        results = [op(self.constant(self.rows, classes) * 9, self.ids(classes), *how) for how in [(0.1, 2), (0, None)]]
        return [part for result in results for part in result if part is not None]

    def sum_of_squares(self, op: Any) -> list[Tensor]:
        return [paddle.to_tensor(op([self.constant(self.sizes.width, columns) for columns in self.sizes.columns]))]

    def adamw(self, op: Any) -> list[Tensor]:
        states = []
        for columns in self.sizes.columns:
            parameter, gradient, first, second = (self.constant(self.sizes.width, columns) for _ in range(4))
            powers = paddle.full([1], 0.81), paddle.full([1], 0.98)
            states.append(AdamState(parameter, gradient, first, second.abs(), *powers))
        rates = [0.5 / (index + 1) for index in range(len(states))]
        op(states, AdamStep(rates, rates[::-1], beta1=0.9, beta2=0.99, epsilon=0.01, clip=0.7))
        return [tensor for state in states for tensor in state]


def _results(slot: str, op: Callable[..., Any], sizes: Sizes, dtype: str) -> list[np.ndarray]:
    probe = _Probe(sizes, dtype)
    with paddle.set_grad_enabled(True), paddle.amp.auto_cast(False):
        outputs = getattr(probe, slot)(op)
        if probe.leaves:
            paddle.autograd.backward(outputs, [probe.constant(*output.shape) for output in outputs])
    return [tensor.astype("float32").numpy() for tensor in [*outputs, *(leaf.grad for leaf in probe.leaves)]]


def compare(slot: str, op: Callable[..., Any], twin: Callable[..., Any], dtype: str, sizes: Sizes) -> None:
    """Raises ArithmeticError if a value or a gradient of `op` differs from its twin's."""
    pairs = zip(_results(slot, op, sizes, dtype), _results(slot, twin, sizes, dtype), strict=True)
    for index, (got, expected) in enumerate(pairs):
        error = np.abs(got - expected).max() if got.shape == expected.shape else np.inf
        if not error <= _TOLERANCES[dtype] * max(1.0, np.abs(expected).max()):
            raise ArithmeticError(f"its result {index} differs from plain Paddle's by {error:.3g}")
