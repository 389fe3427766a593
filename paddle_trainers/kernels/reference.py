"""Every op in plain Paddle. These define what is right, and run wherever a fused version is missing or wrong.

Activations are [tokens, width], with no padding. Paddle's autograd supplies the gradients.
"""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from paddle_trainers import sums
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.adafactor import adafactor as adafactor
from paddle_trainers.kernels.operands import (
    AdamState,
    AdamStep,
    AttentionHeads,
    TokenLosses,
)
from paddle_trainers.kernels.plain_attention import attention as attention
from paddle_trainers.kernels.plain_attention import cached_attention as cached_attention
from paddle_trainers.kernels.plain_attention import general_attention as general_attention
from paddle_trainers.kernels.plain_attention import hashed_dropout
from paddle_trainers.kernels.plain_attention import soft_cap as soft_cap
from paddle_trainers.kernels.projection import Projection, compute_dtype

Tensor: TypeAlias = paddle.Tensor
F = paddle.nn.functional

_ACTIVATION_FUNCTIONS = {"silu": F.silu, "relu": F.relu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate=True)}


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    if table.dtype == compute_dtype(table):
        return F.embedding(ids, table)
    rows = paddle.gather(table, ids.flatten()).astype(compute_dtype(table))
    return rows.reshape([*ids.shape, table.shape[1]])


def dropout(x: Tensor, rate: float, seed: int) -> Tensor:
    return hashed_dropout(x, rate, seed, lambda: np.arange(x.size, dtype=np.uint32))


def linear(x: Tensor, projections: Sequence[Projection]) -> Tensor:
    """The projections of x, side by side."""
    outputs = []
    for projection in projections:
        y = projection.matmul(x)
        lora = projection.lora
        if lora is not None:
            y = y + (dropout(x, lora.dropout, lora.seed) @ lora.a * lora.scale) @ lora.b
        if projection.bias is not None:
            y = y + projection.bias
        outputs.append(y)
    return outputs[0] if len(outputs) == 1 else paddle.concat(outputs, axis=1)


def scaled_sum(x: Tensor, factor: float, addend: Tensor | None = None) -> Tensor:
    """x factor + addend."""
    scaled = x if factor == 1 else x * factor
    return scaled if addend is None else addend + scaled


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    with paddle.amp.auto_cast(False):
        wide = x.astype("float32")
        mean_square = (wide * wide).sum(-1, keepdim=True) / wide.shape[-1]
        normed = wide * paddle.rsqrt(mean_square + epsilon)
        if offset:  # in half precision, the sum would lose most of the weight's digits
            return (normed * (weight.astype("float32") + offset)).astype(weight.dtype)
        return normed.astype(weight.dtype) * weight


def add_rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """t = x + update, and t / sqrt(mean(t^2) + epsilon) x (weight + offset)."""
    total = x if update is None else x + update
    return total, _rms_norm(total, weight, epsilon, offset)


def qk_norm(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, heads: AttentionHeads, epsilon: float, offset: float = 0.0
) -> Tensor:
    """The RMS norm of the queries and of the keys, in runs as long as the weight: one head, or all of them."""

    def normed(x: Tensor, weight: Tensor) -> Tensor:
        runs = x.reshape([-1, weight.shape[0]])
        return _rms_norm(runs, weight, epsilon, offset).astype(x.dtype).reshape(x.shape)

    q, k, v = qkv.split([heads.query_width, heads.kv_width // 2, heads.kv_width // 2], axis=1)
    return paddle.concat([normed(q, q_weight), normed(k, k_weight), v], axis=1)


def add_layer_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """t = x + update, and the layer norm of t."""
    total = x if update is None else x + update
    # Given a frozen weight, Paddle's CPU layer norm leaves it out of the input's gradient.
    return total, F.layer_norm(total, total.shape[-1], epsilon=epsilon) * weight + bias


def activate(x: Tensor, kind: str) -> Tensor:
    """`kind` is one of ACTIVATIONS."""
    return _ACTIVATION_FUNCTIONS[kind](x)


def gated(gate_up: Tensor, kind: str) -> Tensor:
    """activate(gate) x up, where a row holds the gate and then the up projection."""
    gate, up = gate_up.chunk(2, axis=-1)
    return activate(gate, kind) * up


def swiglu(gate_up: Tensor) -> Tensor:
    return gated(gate_up, "silu")


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates n pairs at the start of x's last axis, where `cos` has n angles: (i, i + n), or (2i, 2i + 1)."""
    count = cos.shape[-1]
    if 2 * count < x.shape[-1]:
        turned, rest = x.split([2 * count, -1], axis=-1)
        return paddle.concat([rotate_pairs(turned, cos, sin, interleaved), rest], axis=-1)
    cos = cos.astype(x.dtype)
    sin = sin.astype(x.dtype)
    first, second = x.reshape([*x.shape[:-1], count, 2]).unbind(-1) if interleaved else x.chunk(2, axis=-1)
    pair = [first * cos - second * sin, second * cos + first * sin]
    return paddle.stack(pair, axis=-1).reshape(x.shape) if interleaved else paddle.concat(pair, axis=-1)


def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, heads: AttentionHeads, interleaved: bool = False) -> Tensor:
    """`rotate_pairs` on each query and key head. `cos` and `sin` are [tokens, head_dim / 2], or narrower."""
    tokens = qkv.shape[0]
    by_head = qkv.reshape([tokens, -1, heads.head_dim])
    qk, v = by_head.split([heads.num_heads + heads.num_kv_heads, heads.num_kv_heads], axis=1)
    qk = rotate_pairs(qk, cos.unsqueeze(1), sin.unsqueeze(1), interleaved)
    return paddle.concat([qk, v], axis=1).reshape([tokens, -1])


def _log_sum_exp(logits: Tensor) -> Tensor:
    """On a CPU, F.log_softmax is quadratic in the class count, and logsumexp loses the small terms of a long row."""
    if not logits.place.is_cpu_place():
        return paddle.logsumexp(logits, axis=1)
    top = logits.detach().max(axis=1)
    total = paddle.exp(logits - top.unsqueeze(1)).sum(axis=1, dtype="float64")
    return top + total.log().astype("float32")


def token_losses(logits: Tensor, labels: Tensor, smoothing: float) -> TokenLosses:
    """(1 - smoothing) x the label's negative log-probability + smoothing x its mean over the classes."""
    with paddle.amp.auto_cast(False):
        logits = logits.astype("float32")
        log_total = _log_sum_exp(logits)
        nll = log_total - paddle.index_sample(logits, labels.unsqueeze(1)).squeeze(1)
        objective = nll
        if smoothing:
            objective = (1 - smoothing) * nll + smoothing * (log_total - logits.mean(axis=1))
        return TokenLosses(objective, nll, logits.detach().argmax(axis=1), None)


def cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float, scale: float | None, cap: float | None = None
) -> TokenLosses:
    """`token_losses` of the capped logits, and the gradient of `scale` x the summed objective unless that is None.

    May overwrite the logits.
    """
    logits = logits.detach()
    if scale is None:
        return token_losses(soft_cap(logits, cap), labels, smoothing)
    logits.stop_gradient = False
    with paddle.set_grad_enabled(True):
        losses = token_losses(soft_cap(logits, cap), labels, smoothing)
        (gradient,) = paddle.grad(losses.objective.sum() * scale, logits)
    return TokenLosses(losses.objective.detach(), losses.nll.detach(), losses.best, gradient)


def sum_of_squares(tensors: Sequence[Tensor]) -> sums.Sum:
    return sum(sums.total(tensor.astype("float32").square().sum()) for tensor in tensors)


def adamw(states: Sequence[AdamState], step: AdamStep) -> None:
    """Scales the gradients by `clip`, applies AdamW, and sets the gradients to zero."""
    with paddle.no_grad():
        for state, rate, decay in zip(states, step.rates, step.decays, strict=True):
            gradient = state.gradient * step.clip
            moment1 = step.beta1 * state.moment1 + (1 - step.beta1) * gradient
            moment2 = step.beta2 * state.moment2 + (1 - step.beta2) * gradient * gradient
            denominator = paddle.sqrt(moment2 / (1 - state.beta2_power)) + step.epsilon
            direction = moment1 / (1 - state.beta1_power) / denominator
            paddle.assign(state.parameter * (1 - rate * decay) - rate * direction, state.parameter)
            paddle.assign(gradient * 0, state.gradient)
            paddle.assign(moment1, state.moment1)
            paddle.assign(moment2, state.moment2)
            paddle.assign(state.beta1_power * step.beta1, state.beta1_power)
            paddle.assign(state.beta2_power * step.beta2, state.beta2_power)
