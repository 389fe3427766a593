"""`linear` and `embedding`, the ops with large weights. Their gradients are added straight into `parameter.grad`.

That spares a weight-sized temporary and a pass over it, and means that gradient hooks on these parameters do not fire.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.cpu.rowwise_ops import apply_dropout_mask
from paddle_trainers.kernels.native import (
    Matrix,
    address,
    call,
    checked_indices,
    gradient_buffer,
    matrix,
    multiply,
    new_matrix,
    transposed_copy,
)
from paddle_trainers.kernels.projection import LoraTerm, Projection

Tensor: TypeAlias = paddle.Tensor
PyLayerContext: TypeAlias = paddle.autograd.PyLayerContext


@lru_cache(maxsize=4)
def _ones(rows: int) -> Matrix:
    """A bias is one more product, with a column of ones."""
    return matrix(paddle.ones([rows, 1], "float32"))


def _lora_input(lora: LoraTerm, x: Matrix) -> Matrix:
    if not lora.dropout:
        return x
    return matrix(apply_dropout_mask(x.owner, lora.dropout, lora.seed))


def _lora_forward(lora: LoraTerm, x: Matrix, y: Matrix) -> Matrix:
    """Adds the term to y, and returns its low-rank states: scale x dropout(x) a."""
    a = matrix(lora.a)
    low_rank = new_matrix(x.rows, a.columns)
    multiply(_lora_input(lora, x), a, low_rank, scale=lora.scale)
    multiply(low_rank, matrix(lora.b), y, add=True)
    return low_rank


def _lora_backward(lora: LoraTerm, x: Matrix, low_rank: Matrix, dy: Matrix, dx: Matrix | None) -> None:
    d_low_rank = new_matrix(low_rank.rows, low_rank.columns)
    multiply(dy, matrix(lora.b, transposed=True), d_low_rank, scale=lora.scale)
    if not lora.b.stop_gradient:
        multiply(low_rank.transpose(), dy, matrix(gradient_buffer(lora.b)), add=True)
    if not lora.a.stop_gradient:
        multiply(_lora_input(lora, x).transpose(), d_low_rank, matrix(gradient_buffer(lora.a)), add=True)
    if dx is None:
        return
    if lora.dropout:
        d_dropped = new_matrix(dx.rows, dx.columns)
        multiply(d_low_rank, matrix(lora.a, transposed=True), d_dropped)
        apply_dropout_mask(d_dropped.owner, lora.dropout, lora.seed, add_to=dx.owner)
    else:
        multiply(d_low_rank, matrix(lora.a, transposed=True), dx, add=True)


def _project(inputs: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, list[Tensor]]:
    """The outputs side by side, and the low-rank states of each LoRA term."""
    x = matrix(inputs)
    widths = [projection.out_features for projection in projections]
    outputs = new_matrix(x.rows, sum(widths))
    low_rank_states = []
    start = 0
    for projection, width in zip(projections, widths, strict=True):
        y = outputs.column_range(start, width)
        projection.cpu_forward(x, y)
        if projection.bias is not None:
            multiply(_ones(x.rows), matrix(projection.bias), y, add=True)
        if projection.lora is not None:
            low_rank_states.append(_lora_forward(projection.lora, x, y).owner)
        start += width
    return outputs.owner, low_rank_states


class _Linear(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, x: Tensor, projections: Sequence[Projection], *trained: Tensor) -> Tensor:
        """`trained` are the projections' trained parameters, without which autograd might not call `backward`."""
        y, low_rank_states = _project(x, projections)
        ctx.projections = projections
        ctx.trained_count = len(trained)
        ctx.dx_shape = None if x.stop_gradient else x.shape
        if low_rank_states or not all(projection.weight.stop_gradient for projection in projections):
            ctx.save_for_backward(x, *low_rank_states)
        else:  # a frozen projection needs no input for its backward pass
            ctx.save_for_backward()
        return y

    @staticmethod
    def backward(ctx: PyLayerContext, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved = map(matrix, ctx.saved_tensor() or ())
        x = next(saved, None)
        x_transposed = None  # copied once, for all the projections that need it
        all_dy = matrix(d_outputs.contiguous())
        dx = None if ctx.dx_shape is None else new_matrix(*ctx.dx_shape)
        start = 0
        for projection in ctx.projections:
            dy = all_dy.column_range(start, projection.out_features)
            if dx is not None:
                projection.cpu_backward(dy, dx, add=start > 0)
            if not projection.weight.stop_gradient:
                assert x is not None
                d_weight = matrix(gradient_buffer(projection.weight))
                if projection.transposed:
                    multiply(dy.transpose(), x, d_weight, add=True)
                else:
                    x_transposed = x_transposed or transposed_copy(x)
                    multiply(x_transposed, dy, d_weight, add=True)
            if projection.bias is not None and not projection.bias.stop_gradient:
                multiply(_ones(dy.rows).transpose(), dy, matrix(gradient_buffer(projection.bias)), add=True)
            if projection.lora is not None:
                assert x is not None
                _lora_backward(projection.lora, x, next(saved), dy, dx)
            start += dy.columns
        already_added = [None] * ctx.trained_count
        return (None if dx is None else dx.owner, *already_added)


def linear(x: Tensor, projections: Sequence[Projection]) -> Tensor:
    x = x.contiguous()
    if not paddle.is_grad_enabled():
        return _project(x, projections)[0]
    trained = [tensor for projection in projections for tensor in projection.parameters() if not tensor.stop_gradient]
    return _Linear.apply(x, projections, *trained)


class _Embedding(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, table: Tensor, ids: Tensor) -> Tensor:
        ctx.table = table
        ctx.ids = checked_indices(ids.numpy(), ids.shape[0], table.shape[0])
        return paddle.gather(table, ids).astype(paddle.float32)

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
