"""The CPU operations that own large weights. Their gradients are added straight into `parameter.grad`.

That spares a weight-sized temporary and a pass over it, and means that gradient hooks on these parameters do not fire.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.native import Matrix, address, call, checked_indices, checked_rate, empty, multiply
from paddle_trainers.kernels.operands import LowRank, Projection

Tensor: TypeAlias = paddle.Tensor


def gradient_buffer(parameter: Tensor) -> Tensor:
    if not parameter.is_leaf:
        raise ValueError("A kernel's weight must be a parameter itself, not something computed from one.")
    if parameter.grad is None:
        parameter.grad = paddle.zeros_like(parameter)
    return parameter.grad


def _columns(projections: Sequence[Projection]) -> Iterator[tuple[Projection, range]]:
    start = 0
    for projection in projections:
        yield projection, range(start, start := start + projection.width)


def drop(x: Tensor, rate: float, seed: int, add_to: Tensor | None = None) -> Tensor:
    (rows, width), out = x.shape, empty(*x.shape) if add_to is None else add_to
    source, target = address(x, rows, width), address(out, rows, width)
    call("dropout", rows, width, source, checked_rate(rate), seed, target, add_to is not None)
    return out


@lru_cache(maxsize=4)
def _ones(rows: int) -> Tensor:
    """A bias is one more product, with a column of ones."""
    return paddle.ones([rows, 1], "float32")


def _project(x: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, list[Tensor]]:
    """The result, and each LoRA term's scale x dropout(x) a."""
    rows, source = x.shape[0], Matrix(x)
    y = empty(rows, sum(projection.width for projection in projections))
    narrow = []
    for (weight, transposed, lora, bias), columns in _columns(projections):
        target = Matrix(y, columns=columns)
        multiply(source, Matrix(weight, transposed), target)
        if bias is not None:
            multiply(Matrix(_ones(rows)), Matrix(bias), target, add=True)
        if lora:
            narrow.append(empty(rows, lora.a.shape[1]))
            middle = Matrix(narrow[-1])
            multiply(
                Matrix(drop(x, lora.dropout, lora.seed)) if lora.dropout else source,
                Matrix(lora.a),
                middle,
                scale=lora.scale,
            )
            multiply(middle, Matrix(lora.b), target, add=True)
    return y, narrow


def _lora_backward(lora: LowRank, x: Tensor, narrow: Tensor, dy: Matrix, dx: Tensor | None) -> None:
    d_narrow = Matrix(empty(*narrow.shape))
    multiply(dy, Matrix(lora.b, True), d_narrow, scale=lora.scale)
    if not lora.b.stop_gradient:
        multiply(Matrix(narrow, True), dy, Matrix(gradient_buffer(lora.b)), add=True)
    if not lora.a.stop_gradient:
        source = drop(x, lora.dropout, lora.seed) if lora.dropout else x
        multiply(Matrix(source, True), d_narrow, Matrix(gradient_buffer(lora.a)), add=True)
    if dx is not None and lora.dropout:
        undropped = empty(*dx.shape)
        multiply(d_narrow, Matrix(lora.a, True), Matrix(undropped))
        drop(undropped, lora.dropout, lora.seed, add_to=dx)
    elif dx is not None:
        multiply(d_narrow, Matrix(lora.a, True), Matrix(dx), add=True)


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
        x, *narrow = ctx.saved_tensor() or [None]
        dy, dx = dy.contiguous(), empty(*ctx.shape) if ctx.needs_dx else None
        for (weight, transposed, lora, bias), columns in _columns(ctx.projections):
            part = Matrix(dy, columns=columns)
            if dx is not None:
                multiply(part, Matrix(weight, not transposed), Matrix(dx), add=columns.start > 0)
            if not weight.stop_gradient:
                factors = (Matrix(dy, True, columns), Matrix(x)) if transposed else (Matrix(x, True), part)
                multiply(*factors, Matrix(gradient_buffer(weight)), add=True)
            if bias is not None and not bias.stop_gradient:
                multiply(Matrix(_ones(part.rows), True), part, Matrix(gradient_buffer(bias)), add=True)
            if lora:
                _lora_backward(lora, x, narrow.pop(0), part, dx)
        return (dx, *[None] * ctx.trained)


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
