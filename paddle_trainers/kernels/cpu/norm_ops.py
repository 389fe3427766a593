"""The residual sum and the norm after it, in one pass, and the norm of queries and keys."""

from typing import TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.native import FLOAT_BYTES, address, call, empty, gradient_address
from paddle_trainers.kernels.operands import AttentionHeads

Tensor: TypeAlias = paddle.Tensor
PyLayerContext: TypeAlias = paddle.autograd.PyLayerContext


def _add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float, offset: float
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    total = x if update is None else empty(rows, width)
    normed = empty(rows, width)
    call(
        "add_norm",
        rows,
        width,
        address(x, rows, width),
        None if update is None else address(update, rows, width),
        address(weight, width),
        offset,
        None if bias is None else address(bias, width),
        epsilon,
        total.data_ptr(),
        normed.data_ptr(),
    )
    return total, normed


def _add_norm_backward(
    ctx: PyLayerContext, d_normed: Tensor, d_total: Tensor | None, *, with_copy: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of the sum, twice: as two tensors `with_copy`, and else as the same one."""
    (total,) = ctx.saved_tensor()
    rows, width = total.shape
    dx = empty(rows, width)
    d_copy = empty(rows, width) if with_copy else dx
    d_normed = d_normed.contiguous()
    if d_total is not None:
        d_total = d_total.contiguous()
    call(
        "add_norm_backward",
        rows,
        width,
        address(total, rows, width),
        address(ctx.weight, width),
        ctx.offset,
        ctx.bias is not None,
        ctx.epsilon,
        address(d_normed, rows, width),
        None if d_total is None else address(d_total, rows, width),
        dx.data_ptr(),
        d_copy.data_ptr() if with_copy else None,
        gradient_address(ctx.weight),
        gradient_address(ctx.bias),
    )
    return dx, d_copy


class _AddNorm(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext,
        x: Tensor,
        update: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        epsilon: float,
        offset: float,
    ) -> Tensor | tuple[Tensor, Tensor]:
        total, normed = _add_norm(x, update, weight, bias, epsilon, offset)
        ctx.weight = weight
        ctx.bias = bias
        ctx.epsilon = epsilon
        ctx.offset = offset
        ctx.has_update = update is not None
        ctx.needs_dx = not x.stop_gradient
        ctx.needs_d_update = update is not None and not update.stop_gradient
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(total)
        return normed if update is None else (normed, total)

    @staticmethod
    def backward(
        ctx: PyLayerContext, d_normed: Tensor | None, d_total: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        # Autograd may add into a gradient in place, so two inputs must not share one.
        needs_both = ctx.needs_dx and ctx.needs_d_update
        if d_normed is None:
            dx = d_total
            d_update = d_total.clone() if needs_both and d_total is not None else d_total
        else:
            dx, d_update = _add_norm_backward(ctx, d_normed, d_total, with_copy=needs_both)

        # One for each tensor that `forward` took. The kernel has added the parameters' to their buffers.
        gradients = [dx if ctx.needs_dx else None]
        if ctx.has_update:
            gradients.append(d_update if ctx.needs_d_update else None)
        gradients.append(None)
        if ctx.bias is not None:
            gradients.append(None)
        return tuple(gradients)


def add_layer_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    if update is not None:
        update = update.contiguous()
    if not paddle.is_grad_enabled():
        return _add_norm(x, update, weight, bias, epsilon, offset)
    if update is None:
        return x, _AddNorm.apply(x, None, weight, bias, epsilon, offset)
    normed, total = _AddNorm.apply(x, update, weight, bias, epsilon, offset)
    return total, normed


def add_rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    return add_layer_norm(x, update, weight, None, epsilon, offset)


class _QKNorm(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext,
        qkv: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        heads: AttentionHeads,
        epsilon: float,
        offset: float,
    ) -> Tensor:
        rows = qkv.shape[0]
        source = address(qkv, rows, heads.qkv_width)
        out = empty(rows, heads.qkv_width)
        call("scaled_sum", rows, heads.qkv_width, source, 1.0, None, out.data_ptr())  # a copy, for the values
        ctx.parts = []
        for weight, first, count in (
            (q_weight, 0, heads.query_width),
            (k_weight, heads.query_width, heads.kv_width // 2),
        ):
            size = weight.shape[0]
            if count % size:
                raise ValueError(f"A norm of size {size} does not divide {count} columns.")
            start = FLOAT_BYTES * first
            operands = (rows, heads.qkv_width, count, size, source + start, address(weight, size), offset, epsilon)
            call("norm_runs", *operands, out.data_ptr() + start)
            ctx.parts.append((weight, start, operands))
        ctx.needs_dx = not qkv.stop_gradient
        ctx.save_for_backward(qkv)  # which keeps the addresses in `operands` valid
        return out

    @staticmethod
    def backward(ctx: PyLayerContext, dy: Tensor) -> tuple[Tensor | None, None, None]:
        (qkv,) = ctx.saved_tensor()
        dy = dy.contiguous()
        source = address(dy, *qkv.shape)
        dx = dy.clone()
        for weight, start, operands in ctx.parts:
            d_weight = gradient_address(weight)
            call("norm_runs_backward", *operands, source + start, dx.data_ptr() + start, d_weight)
        return dx if ctx.needs_dx else None, None, None


def qk_norm(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, heads: AttentionHeads, epsilon: float, offset: float = 0.0
) -> Tensor:
    return _QKNorm.apply(qkv.contiguous(), q_weight, k_weight, heads, epsilon, offset)
