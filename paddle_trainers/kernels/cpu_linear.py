"""The CPU operations that own large weights. Their gradients are added straight into `parameter.grad`.

That spares a weight-sized temporary and a pass over it, and means that gradient hooks on these parameters do not fire.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.native import (
    Matrix,
    address,
    call,
    checked_indices,
    checked_rate,
    empty,
    flipped_copy,
    matrix,
    multiply,
    new_matrix,
)
from paddle_trainers.kernels.operands import LowRank, Projection

Tensor: TypeAlias = paddle.Tensor


def gradient_buffer(parameter: Tensor) -> Tensor:
    if not parameter.is_leaf:
        raise ValueError("A kernel's weight must be a parameter itself, not something computed from one.")
    if (gradient := parameter.grad) is not None:
        return gradient
    parameter.grad = paddle.zeros_like(parameter)
    return parameter.grad


def drop(x: Tensor, rate: float, seed: int, add_to: Tensor | None = None) -> Tensor:
    (rows, width), out = x.shape, empty(*x.shape) if add_to is None else add_to
    source, target = address(x, rows, width), address(out, rows, width)
    call("dropout", rows, width, source, checked_rate(rate), seed, target, add_to is not None)
    return out


@lru_cache(maxsize=4)
def _ones(rows: int) -> Matrix:
    """A bias is one more product, with a column of ones."""
    return matrix(paddle.ones([rows, 1], "float32"))


def _project(x: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, list[Tensor]]:
    """The result, and each LoRA term's scale x dropout(x) a."""
    source, weights = matrix(x), [matrix(p.weight, p.transposed) for p in projections]
    y, start, narrow = new_matrix(source.rows, sum(weight.columns for weight in weights)), 0, []
    for weight, (_, _, lora, bias) in zip(weights, projections, strict=True):
        target, start = y.part(start, weight.columns), start + weight.columns
        multiply(source, weight, target)
        if bias is not None:
            multiply(_ones(source.rows), matrix(bias), target, add=True)
        if lora:
            a, kept = matrix(lora.a), matrix(drop(x, lora.dropout, lora.seed)) if lora.dropout else source
            multiply(kept, a, middle := new_matrix(source.rows, a.columns), scale=lora.scale)
            multiply(middle, matrix(lora.b), target, add=True)
            narrow.append(middle.owner)
    return y.owner, narrow


def _lora_backward(lora: LowRank, x: Matrix, narrow: Matrix, dy: Matrix, dx: Matrix | None) -> None:
    d_narrow = new_matrix(narrow.rows, narrow.columns)
    multiply(dy, matrix(lora.b, True), d_narrow, scale=lora.scale)
    if not lora.b.stop_gradient:
        multiply(narrow.flipped(), dy, matrix(gradient_buffer(lora.b)), add=True)
    if not lora.a.stop_gradient:
        kept = matrix(drop(x.owner, lora.dropout, lora.seed)) if lora.dropout else x
        multiply(kept.flipped(), d_narrow, matrix(gradient_buffer(lora.a)), add=True)
    if dx and lora.dropout:
        multiply(d_narrow, matrix(lora.a, True), undropped := new_matrix(dx.rows, dx.columns))
        drop(undropped.owner, lora.dropout, lora.seed, add_to=dx.owner)
    elif dx:
        multiply(d_narrow, matrix(lora.a, True), dx, add=True)


class _Linear(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projections: Sequence[Projection], *trained: Tensor) -> Tensor:
        y, narrow = _project(x, projections)
        ctx.projections, ctx.trained, ctx.shape, ctx.needs_dx = projections, len(trained), x.shape, not x.stop_gradient
        # A frozen projection needs no input for its backward pass.
        keeps_x = narrow or not all(p.weight.stop_gradient for p in projections)
        ctx.save_for_backward(*([x, *narrow] if keeps_x else []))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, whole = [matrix(tensor) for tensor in ctx.saved_tensor() or ()], matrix(dy.contiguous())
        dx, start, x_flipped = new_matrix(*ctx.shape) if ctx.needs_dx else None, 0, None
        for weight, transposed, lora, bias in ctx.projections:
            back = matrix(weight, not transposed)
            part = whole.part(start, back.rows)
            if dx:
                multiply(part, back, dx, add=start > 0)
            if not weight.stop_gradient and transposed:
                multiply(part.flipped(), saved[0], matrix(gradient_buffer(weight)), add=True)
            elif not weight.stop_gradient:
                x_flipped = x_flipped or flipped_copy(saved[0])
                multiply(x_flipped, part, matrix(gradient_buffer(weight)), add=True)
            if bias is not None and not bias.stop_gradient:
                multiply(_ones(part.rows).flipped(), part, matrix(gradient_buffer(bias)), add=True)
            if lora:
                _lora_backward(lora, saved[0], saved.pop(1), part, dx)
            start += back.rows
        return (dx.owner if dx else None, *[None] * ctx.trained)


def linear(x: Tensor, projections: Sequence[Projection]) -> Tensor:
    x = x.contiguous()
    if not paddle.is_grad_enabled():
        return _project(x, projections)[0]
    trained = [tensor for projection in projections for tensor in projection.tensors() if not tensor.stop_gradient]
    return _Linear.apply(x, projections, *trained)


class _Embedding(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.table, ctx.ids = table, checked_indices(ids.numpy(), ids.shape[0], table.shape[0])
        return paddle.gather(table, ids)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None]:
        dy, count, (size, width) = dy.contiguous(), len(ctx.ids), ctx.table.shape
        target = address(gradient_buffer(ctx.table), size, width)
        call("add_rows", count, width, ctx.ids.ctypes.data, address(dy, count, width), target)
        return None, None


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    return _Embedding.apply(table, ids)
