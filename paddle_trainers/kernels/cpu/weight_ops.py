"""`linear` and `embedding`, the ops with large weights. Their gradients are added straight into `parameter.grad`.

That spares a weight-sized temporary and a pass over it, and means that gradient hooks on these parameters do not fire.
"""

import ctypes
from collections.abc import Sequence
from typing import TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.native import (
    DOUBLE,
    INTEGER,
    POINTER,
    Matrix,
    address,
    call,
    checked_indices,
    checked_rate,
    dense_matrix,
    empty,
    gradient_address,
    gradient_buffer,
)
from paddle_trainers.kernels.projection import Projection

Tensor: TypeAlias = paddle.Tensor
PyLayerContext: TypeAlias = paddle.autograd.PyLayerContext


class _Linear(ctypes.Structure):
    """The same fields as Linear in linear.h."""

    _fields_ = [
        ("weight", Matrix),
        ("bias", POINTER),
        ("a", POINTER),
        ("b", POINTER),
        ("rank", INTEGER),
        ("seed", INTEGER),
        ("scale", DOUBLE),
        ("dropout", DOUBLE),
        ("d_weight", POINTER),
        ("d_bias", POINTER),
        ("d_a", POINTER),
        ("d_b", POINTER),
    ]


class _Operands:
    """Projections of inputs of this width, checked and as the kernels take them."""

    def __init__(self, projections: Sequence[Projection], in_features: int) -> None:
        self.projections = projections
        self.in_features = in_features
        self.array = (_Linear * len(projections))()
        self.out_features = 0
        self.ranks = 0
        self.forward_flops = 0  # for one token
        for projection, linear in zip(projections, self.array, strict=True):
            self._describe(projection, linear)

    def _describe(self, projection: Projection, linear: _Linear) -> None:
        inputs = projection.in_features
        outputs = projection.out_features
        if inputs != self.in_features:
            raise ValueError(f"A projection of {inputs} inputs cannot take {self.in_features}.")
        linear.weight = projection.cpu_matrix()
        self.out_features += outputs
        self.forward_flops += 2 * inputs * outputs
        if projection.bias is not None:
            shape = projection.bias.shape
            linear.bias = address(projection.bias, *[1] * (len(shape) - 1), outputs)
            self.forward_flops += 2 * outputs
        lora = projection.lora
        if lora is not None:
            rank = lora.a.shape[1]
            linear.a = address(lora.a, inputs, rank)
            linear.b = address(lora.b, rank, outputs)
            linear.rank = rank
            linear.seed = lora.seed
            linear.scale = lora.scale
            linear.dropout = checked_rate(lora.dropout)
            self.ranks += rank
            self.forward_flops += 2 * rank * (inputs + outputs)

    def add_gradients(self, with_dx: bool) -> int:
        """Points the kernel at the trained parameters' gradients, and returns the backward FLOPs for one token."""
        products = 0
        for projection, linear in zip(self.projections, self.array, strict=True):
            inputs = self.in_features
            outputs = projection.out_features
            linear.d_weight = gradient_address(projection.weight)
            linear.d_bias = gradient_address(projection.bias)
            products += inputs * outputs * (with_dx + bool(linear.d_weight)) + outputs * bool(linear.d_bias)
            lora = projection.lora
            if lora is not None:
                linear.d_a = gradient_address(lora.a)
                linear.d_b = gradient_address(lora.b)
                products += linear.rank * (inputs * (with_dx + bool(linear.d_a)) + outputs * (1 + bool(linear.d_b)))
        return 2 * products


def _half_stride(columns: int) -> int:
    """As in linear.h."""
    return (-(-columns // 32) | 1) * 32


def _project(x: Tensor, operands: _Operands, low_rank: Tensor | None, half_x: Tensor | None, bf16: bool) -> Tensor:
    rows = x.shape[0]
    source = address(x, rows, operands.in_features)
    y = empty(rows, operands.out_features)
    call(
        "linear",
        rows,
        source,
        len(operands.array),
        operands.array,
        y.data_ptr(),
        None if low_rank is None else low_rank.data_ptr(),
        None if half_x is None else half_x.data_ptr(),
        bf16,
        flops=rows * operands.forward_flops,
    )
    return y


class _Projections(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, x: Tensor, operands: _Operands, bf16: bool, *trained: Tensor) -> Tensor:
        """`trained` are the projections' trained parameters, without which autograd might not call `backward`."""
        rows = x.shape[0]
        low_rank = empty(rows * operands.ranks) if operands.ranks else None
        # A frozen projection needs no input for its backward pass.
        needs_x = low_rank is not None or not all(each.weight.stop_gradient for each in operands.projections)
        half_x = empty(rows, _half_stride(operands.in_features), dtype=paddle.bfloat16) if needs_x and bf16 else None
        y = _project(x, operands, low_rank, half_x, bf16)
        ctx.operands = operands
        ctx.bf16 = bf16
        ctx.rows = rows
        ctx.trained_count = len(trained)
        ctx.needs_dx = not x.stop_gradient
        saved = [x if needs_x and not bf16 else half_x, low_rank]
        ctx.save_for_backward(*[tensor for tensor in saved if tensor is not None])
        return y

    @staticmethod
    def backward(ctx: PyLayerContext, dy: Tensor) -> tuple[Tensor | None, ...]:
        operands = ctx.operands
        rows = ctx.rows
        x, low_rank, *_ = [*(tensor.data_ptr() for tensor in ctx.saved_tensor() or ()), None, None]
        dy = dy.contiguous()
        dx = empty(rows, operands.in_features) if ctx.needs_dx else None
        flops = rows * operands.add_gradients(ctx.needs_dx)
        call(
            "linear_backward",
            rows,
            x,
            len(operands.array),
            operands.array,
            low_rank,
            address(dy, rows, operands.out_features),
            None if dx is None else dx.data_ptr(),
            ctx.bf16,
            flops=flops,
        )
        already_added = [None] * ctx.trained_count
        return (dx, *already_added)


def linear(x: Tensor, projections: Sequence[Projection], bf16: bool = False) -> Tensor:
    """With `bf16`, the factors are rounded to bfloat16, and so is what the backward pass keeps of x."""
    x = x.contiguous()
    operands = _Operands(projections, x.shape[-1])
    if not paddle.is_grad_enabled():
        return _project(x, operands, None, None, bf16)
    trained = [tensor for projection in projections for tensor in projection.parameters() if not tensor.stop_gradient]
    return _Projections.apply(x, operands, bf16, *trained)


class _Embedding(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, table: Tensor, ids: Tensor) -> Tensor:
        tokens = ids.shape[0]
        vocabulary, width = table.shape
        ctx.table = table
        ctx.ids = checked_indices(ids.numpy(), tokens, vocabulary)
        rows = empty(tokens, width)
        call("gather_rows", tokens, ctx.ids.ctypes.data, (Matrix * 1)(dense_matrix(table)), rows.data_ptr())
        return rows

    @staticmethod
    def backward(ctx: PyLayerContext, dy: Tensor) -> tuple[None, None]:
        dy = dy.contiguous()
        tokens = len(ctx.ids)
        vocabulary, width = ctx.table.shape
        d_table = address(gradient_buffer(ctx.table), vocabulary, width)
        call("add_rows", tokens, width, ctx.ids.ctypes.data, address(dy, tokens, width), d_table)
        return None, None


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    return _Embedding.apply(table, ids)
