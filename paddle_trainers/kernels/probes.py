"""Runs an op on seeded inputs, so that two implementations of it can be compared."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.adafactor import AdafactorStep
from paddle_trainers.kernels.operands import (
    ACTIVATIONS,
    AdamState,
    AdamStep,
    AttentionHeads,
    AttentionOptions,
    CacheCursor,
    Spans,
    TokenLosses,
)
from paddle_trainers.kernels.projection import LoraTerm, Projection, activation_dtype
from paddle_trainers.kernels.quantized import Int8Projection, NF4Projection

Tensor: TypeAlias = paddle.Tensor
Implementation: TypeAlias = Callable[..., object]
_TensorOp: TypeAlias = Callable[..., Tensor]
_NormOp: TypeAlias = Callable[..., tuple[Tensor, Tensor]]

_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_BIAS_COLUMNS = 21  # a reach of 10 positions, which the longer rows exceed


@dataclass(frozen=True)
class ProbeSizes:
    lengths: tuple[int, ...] = (1, 53, 17)  # of the rows
    width: int = 72
    columns: tuple[int, ...] = (80, 19)  # of the weights
    heads: AttentionHeads = AttentionHeads(4, 2, 32)
    rank: int = 3


class _Probe:
    """A method for each op, which returns its outputs. Inputs made by `leaf` have their gradients compared too."""

    def __init__(self, sizes: ProbeSizes, dtype: str) -> None:
        self.sizes = sizes
        self.dtype = activation_dtype(dtype)
        self.spans = Spans(sizes.lengths)
        self.tokens = self.spans.tokens
        self.random = np.random.default_rng(0)
        self.leaves: list[Tensor] = []

    def constant(self, *shape: int) -> Tensor:
        return paddle.to_tensor(self.random.standard_normal(shape, dtype=np.float32)).astype(self.dtype)

    def leaf(self, *shape: int) -> Tensor:
        tensor = self.constant(*shape)
        tensor.stop_gradient = False
        self.leaves.append(tensor)
        return tensor

    def ids(self, bound: int) -> Tensor:
        return paddle.to_tensor(self.random.integers(bound, size=self.tokens))

    def embedding(self, op: _TensorOp) -> list[Tensor]:
        vocabulary = self.sizes.columns[0]
        return [op(self.leaf(vocabulary, self.sizes.width), self.ids(vocabulary))]

    def linear(self, op: _TensorOp) -> list[Tensor]:
        width = self.sizes.width
        rank = self.sizes.rank
        projections = []
        for columns in self.sizes.columns:
            projections.append(Projection(self.leaf(width, columns), bias=self.leaf(columns)))
            projections.append(Projection(self.leaf(columns, width), transposed=True))
            for dropout in (0.0, 0.25):
                lora = LoraTerm(self.leaf(width, rank), self.leaf(rank, columns), 0.5, dropout, seed=columns)
                projections.append(Projection(self.constant(width, columns), lora=lora))
        projections += self._frozen_formats(self.sizes.columns[0], width)
        few_rows = [op(self.constant(rows, width), projections) for rows in (1, 3)]
        return [op(self.leaf(self.tokens, width), projections), *few_rows]

    def _frozen_formats(self, rows: int, columns: int) -> list[Projection]:
        count = rows * columns
        bytes_ = self.random.integers(256, size=count, dtype=np.uint8)
        int8 = paddle.to_tensor(bytes_.view(np.int8).reshape(rows, columns))
        nf4 = paddle.to_tensor(bytes_[: math.ceil(count / 2)])
        return [
            Projection(self.constant(columns, rows).astype("bfloat16")),
            Projection(self.constant(rows, columns).astype("bfloat16"), transposed=True),
            Int8Projection(int8, scales=self.constant(rows) / 64),
            NF4Projection(nf4, shape=(rows, columns), scales=self.constant(math.ceil(count / 64))),
        ]

    def add_rms_norm(self, op: _NormOp) -> list[Tensor]:
        x = self.leaf(self.tokens, self.sizes.width)
        update = self.leaf(self.tokens, self.sizes.width)
        weight = self.leaf(self.sizes.width)
        total, normed = op(x, update, weight, 1e-2)
        _, without_update = op(x, None, weight, 1e-2)
        _, with_offset = op(x, update, weight, 1e-2, 1.0)
        _, frozen = op(x, None, weight.detach(), 1e-2)
        _, in_float32 = op(x.astype("float32"), None, weight.astype("float32"), 1e-2)  # as at the O1 level
        return [total, normed, without_update, with_offset, frozen, in_float32]

    def scaled_sum(self, op: _TensorOp) -> list[Tensor]:
        x = self.constant(self.tokens, self.sizes.width)
        with paddle.no_grad():
            return [op(x, 0.3), op(x, 1.0, self.constant(self.tokens, self.sizes.width))]

    def qk_norm(self, op: _TensorOp) -> list[Tensor]:
        heads = self.sizes.heads
        qkv = self.leaf(self.tokens, heads.qkv_width)
        by_head = op(qkv, self.leaf(heads.head_dim), self.leaf(heads.head_dim), heads, 1e-2, 1.0)
        whole = op(qkv, self.leaf(heads.query_width), self.constant(heads.kv_width // 2), heads, 1e-2)
        return [by_head, whole]

    def add_layer_norm(self, op: _NormOp) -> list[Tensor]:
        x = self.leaf(self.tokens, self.sizes.width) + 1
        update = self.leaf(self.tokens, self.sizes.width) + 1
        weight = self.leaf(self.sizes.width)
        bias = self.leaf(self.sizes.width)
        _, frozen = op(x, None, weight.detach(), bias.detach(), 1e-3)
        total, normed = op(x, update, weight, bias, 1e-3)
        _, without_update = op(x, None, weight, bias, 1e-3)
        return [total, normed, without_update, frozen]

    def swiglu(self, op: _TensorOp) -> list[Tensor]:
        return [op(self.leaf(self.tokens, 2 * self.sizes.width) * 4)]

    def activate(self, op: _TensorOp) -> list[Tensor]:
        return [op(self.leaf(self.tokens, 2 * self.sizes.width) * 3, kind) for kind in ACTIVATIONS]

    gated = activate

    def dropout(self, op: _TensorOp) -> list[Tensor]:
        return [op(self.leaf(self.tokens, self.sizes.width), 0.3, 12345)]

    def rotary(self, op: _TensorOp) -> list[Tensor]:
        heads = self.sizes.heads
        qkv = self.leaf(self.tokens, heads.qkv_width)
        outputs = []
        for pairs in (heads.head_dim // 2, heads.head_dim // 4 + 1):
            angles = self.constant(self.tokens, pairs).astype("float32")
            outputs += [op(qkv, angles.cos(), angles.sin(), heads, interleaved) for interleaved in (False, True)]
        return outputs

    def attention(self, op: _TensorOp) -> list[Tensor]:
        heads = self.sizes.heads
        qkv = self.leaf(self.tokens, heads.qkv_width)
        plain = AttentionOptions(heads.head_dim**-0.5, causal=True)
        capped = self._windowed_and_capped()
        return [op(qkv, self.spans, heads, options) for options in (plain, capped, capped._replace(cap=None))]

    def _windowed_and_capped(self) -> AttentionOptions:
        return AttentionOptions(0.2, causal=True, window=max(self.sizes.lengths) // 3 + 1, cap=2.0)

    def general_attention(self, op: _TensorOp) -> list[Tensor]:
        heads = self.sizes.heads
        keys = Spans(self.spans.lengths + np.arange(len(self.sizes.lengths)) * 7)
        q = self.leaf(self.tokens, heads.query_width)
        kv = self.leaf(keys.tokens, heads.kv_width)
        dropout = 0.3 if q.place.is_cpu_place() else 0.0  # elsewhere the seed does not decide the mask
        outputs = []
        for causal in (False, True):
            outputs.append(op(q, kv, self.spans, keys, heads, AttentionOptions(0.1, causal), None))
            options = AttentionOptions(0.2, causal, dropout, seed=7)
            bias = self.leaf(heads.num_heads, _BIAS_COLUMNS)
            outputs.append(op(q, kv, self.spans, keys, heads, options, bias))
        options = self._windowed_and_capped()._replace(dropout=dropout, seed=7)
        outputs.append(op(q, kv, self.spans, keys, heads, options, bias))
        return outputs

    def cached_attention(self, op: _TensorOp) -> list[Tensor]:
        heads = self.sizes.heads
        rows = len(self.sizes.lengths)
        capacity = max(self.sizes.lengths)
        cache = self.constant((rows + 1) * capacity, heads.kv_width)
        cursor = CacheCursor(np.arange(rows, 0, -1), self.spans.lengths - 1, capacity)
        bias = self.constant(heads.num_heads, _BIAS_COLUMNS)
        plain = op(self.constant(rows, heads.qkv_width), cache, cursor, heads, AttentionOptions(0.1, causal=True))
        biased = op(
            self.constant(rows, heads.qkv_width), cache, cursor, heads, AttentionOptions(0.3, causal=True), bias
        )
        windowed = op(self.constant(rows, heads.qkv_width), cache, cursor, heads, self._windowed_and_capped(), bias)
        return [plain, biased, windowed, cache]

    def cross_entropy(self, op: Callable[..., TokenLosses]) -> list[Tensor]:
        classes = sum(self.sizes.columns)
        outputs = []
        for smoothing, scale, cap in [(0.1, 2, None), (0, 2, None), (0, None, None), (0.1, 2, 40.0)]:
            losses = op(self.constant(self.tokens, classes) * 9, self.ids(classes), smoothing, scale, cap)
            outputs += [tensor for tensor in losses if tensor is not None]
        return outputs

    def sum_of_squares(self, op: Callable[..., float]) -> list[Tensor]:
        tensors = [self.constant(self.sizes.width, columns) for columns in self.sizes.columns]
        return [paddle.to_tensor(float(op(tensors)))]

    def adafactor(self, op: Callable[..., None]) -> list[Tensor]:
        rows = self.sizes.width
        columns = self.sizes.columns[0]
        outputs = []
        for shape, *moment_shapes in [[[rows, columns], [rows, 1], [1, columns]], [[columns], [columns]]]:
            weight = self.constant(*shape).astype("float32")
            moments = [self.constant(*each).abs().astype("float32") for each in moment_shapes]
            for clip in (0.1, 9.0):  # the second update is large enough to be held back
                op(weight, self.constant(*shape).astype("float32"), moments, AdafactorStep(0.3, 0.5, 0.1, clip))
            outputs += [weight, *moments]
        return outputs

    def adamw(self, op: Callable[..., None]) -> list[Tensor]:
        states = [
            AdamState(
                parameter=self.constant(self.sizes.width, columns),
                gradient=self.constant(self.sizes.width, columns),
                moment1=self.constant(self.sizes.width, columns),
                moment2=self.constant(self.sizes.width, columns).abs(),
                beta1_power=paddle.full([1], 0.81),
                beta2_power=paddle.full([1], 0.98),
            )
            for columns in self.sizes.columns
        ]
        rates = [0.5 / (index + 1) for index in range(len(states))]
        op(states, AdamStep(rates, decays=rates[::-1], beta1=0.9, beta2=0.99, epsilon=0.01, clip=0.7))
        return [tensor for state in states for tensor in state]


def _outputs_and_gradients(op: str, implementation: Implementation, sizes: ProbeSizes, dtype: str) -> list[np.ndarray]:
    probe = _Probe(sizes, dtype)
    with paddle.set_grad_enabled(True), paddle.amp.auto_cast(False):
        outputs = getattr(probe, op)(implementation)
        if probe.leaves:
            paddle.autograd.backward(outputs, [probe.constant(*each.shape).astype(each.dtype) for each in outputs])
    gradients = [leaf.grad for leaf in probe.leaves]
    return [tensor.astype("float32").numpy() for tensor in outputs + gradients]


def compare(op: str, candidate: Implementation, reference: Implementation, dtype: str, sizes: ProbeSizes) -> None:
    """Raises ArithmeticError if a value or a gradient of `candidate` differs from the reference's."""
    candidate_results = _outputs_and_gradients(op, candidate, sizes, dtype)
    reference_results = _outputs_and_gradients(op, reference, sizes, dtype)
    for index, (found, expected) in enumerate(zip(candidate_results, reference_results, strict=True)):
        error = np.abs(found - expected).max() if found.shape == expected.shape else np.inf
        allowed = _TOLERANCES[dtype] * max(1.0, np.abs(expected).max())
        if not error <= allowed:  # a NaN fails too
            raise ArithmeticError(f"its result {index} differs from plain Paddle's by {error:.3g}")
