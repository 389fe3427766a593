"""Every operation in plain Paddle. These define what is right, and run wherever a fused one is missing or wrong.

Activations are [tokens, width], with no padding. Paddle's autograd supplies the gradients.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import (
    AdamState,
    AdamStep,
    Attending,
    Cursor,
    Heads,
    Projection,
    Spans,
    TokenLosses,
)

Tensor: TypeAlias = paddle.Tensor
F = paddle.nn.functional


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding(ids, table)


def _drop(x: Tensor, rate: float, seed: int, counters: Callable[[], np.ndarray]) -> Tensor:
    """On a CPU a hash of (seed, counter) is the mask, so that a backward pass can make it again without storing it."""
    if not rate or not x.place.is_cpu_place():
        return F.dropout(x, rate)
    bits = counters().astype(np.uint32)
    for salt in (0, seed, 0):
        bits = (bits ^ bits >> 16 ^ np.uint32(salt)) * np.uint32(0x45D9F3B)
    kept = (bits ^ bits >> 16) >= int(rate * 2**32)
    return x * paddle.to_tensor(kept.reshape(x.shape) * np.float32(1 / (1 - rate)), dtype=x.dtype)


def dropout(x: Tensor, rate: float, seed: int) -> Tensor:
    return _drop(x, rate, seed, lambda: np.arange(x.size, dtype=np.uint32))


def linear(x: Tensor, projections: Sequence[Projection]) -> Tensor:
    """The projections of x, side by side."""
    parts = []
    for weight, transposed, lora, bias in projections:
        y = paddle.matmul(x, weight, transpose_y=transposed)
        if lora:
            y = y + (dropout(x, lora.dropout, lora.seed) @ lora.a * lora.scale) @ lora.b
        parts.append(y if bias is None else y + bias)
    return parts[0] if len(parts) == 1 else paddle.concat(parts, axis=1)


def add_rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """t = x + update, and t / sqrt(mean(t^2) + epsilon) x weight."""
    total = x if update is None else x + update
    with paddle.amp.auto_cast(False):
        wide = total.astype("float32")
        normed = wide * paddle.rsqrt((wide * wide).sum(-1, keepdim=True) / wide.shape[-1] + epsilon)
        return total, normed.astype(weight.dtype) * weight


def add_layer_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = x if update is None else x + update
    # Given a frozen weight, Paddle's CPU layer norm leaves it out of the input's gradient.
    return total, F.layer_norm(total, total.shape[-1], epsilon=epsilon) * weight + bias


def activate(x: Tensor, kind: str) -> Tensor:
    """`kind` is one of ACTIVATIONS."""
    return (
        F.gelu(x, approximate=True)
        if kind == "gelu_tanh"
        else {"silu": F.silu, "relu": F.relu, "gelu": F.gelu}[kind](x)
    )


def gated(gate_up: Tensor, kind: str) -> Tensor:
    gate, up = gate_up.chunk(2, axis=1)
    return activate(gate, kind) * up


def swiglu(gate_up: Tensor) -> Tensor:
    return gated(gate_up, "silu")


def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
    """Turns each query and key head's pairs (i, i + size / 2) by the token's angles, which are [tokens, size / 2]."""
    tokens = qkv.shape[0]
    turned, values = qkv.reshape([tokens, -1, heads.size]).split([heads.queries + heads.groups, heads.groups], axis=1)
    first, second = turned.chunk(2, axis=2)
    cos, sin = cos.unsqueeze(1).astype(qkv.dtype), sin.unsqueeze(1).astype(qkv.dtype)
    turned = paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=2)
    return paddle.concat([turned, values], axis=1).reshape([tokens, -1])


def _weights(q: Tensor, k: Tensor, scale: float, offsets: np.ndarray, causal: bool, bias: Tensor | None) -> Tensor:
    """softmax(scale q k' + bias). `offsets` holds each key's position minus its query's, as [..., queries, keys].

    q is [..., groups, heads of a group x queries, size], and the result [..., heads, queries, keys].
    """
    scores = paddle.matmul(q * scale, k, transpose_y=True).astype("float32")
    scores = scores.reshape([*offsets.shape[:-2], -1, *offsets.shape[-2:]])
    if bias is not None:
        reach = bias.shape[1] // 2
        columns = paddle.gather(bias.T, paddle.to_tensor(offsets.clip(-reach, reach).ravel() + reach))
        scores = scores + columns.reshape([*offsets.shape, -1]).moveaxis(-1, -3).astype("float32")
    if causal:
        scores = scores + paddle.to_tensor(np.where(offsets > 0, np.float32("-inf"), np.float32(0))).unsqueeze(-3)
    return F.softmax(scores).astype(k.dtype)


def general_attention(
    q: Tensor, kv: Tensor, queries: Spans, keys: Spans, heads: Heads, how: Attending, bias: Tensor | None = None
) -> Tensor:
    """Each row's queries attend to that row's keys; a group of query heads shares one key head and one value head.

    `kv` holds a token's key heads, then its value heads. `bias` [heads, 2 x reach + 1] is added to the scores, by
    reach + the key's position minus the query's; beyond the reach its outermost column counts.
    """
    outputs, longest = [], int(keys.lengths.max())
    rows = zip(q.split(queries.lengths.tolist()), kv.split(keys.lengths.tolist()), queries.offsets, strict=False)
    for asking, asked, start in rows:
        m, n = asking.shape[0], asked.shape[0]
        k, v = asked.reshape([n, 2, heads.groups, heads.size]).transpose([1, 2, 0, 3]).unbind()
        grouped = asking.reshape([m, -1, heads.size]).transpose([1, 0, 2]).reshape([heads.groups, -1, heads.size])
        offsets = np.arange(n) - np.arange(m)[:, None] - (n - m) * how.causal
        slots = (start + np.arange(m)[:, None]) * heads.queries + np.arange(heads.queries)[:, None, None]
        weights = _weights(grouped, k, how.scale, offsets, how.causal, bias)
        weights = _drop(weights, how.dropout, how.seed, partial(np.add, slots * longest, np.arange(n)))
        out = weights.reshape([heads.groups, -1, n]) @ v
        outputs.append(out.reshape([heads.queries, m, heads.size]).transpose([1, 0, 2]).reshape([m, -1]))
    return paddle.concat(outputs)


def attention(qkv: Tensor, spans: Spans, heads: Heads) -> Tensor:
    """Causal self-attention within each row."""
    q, kv = qkv.split([heads.query_width, heads.cache_width], axis=1)
    return general_attention(q, kv, spans, spans, heads, Attending(heads.size**-0.5, causal=True))


def cached_attention(
    qkv: Tensor, cache: Tensor, cursor: Cursor, heads: Heads, scale: float | None = None, bias: Tensor | None = None
) -> Tensor:
    """One new token a row: stores its key and value at the cursor, and attends to its slot up to there."""
    rows, starts = qkv.shape[0], cursor.slots * cursor.capacity
    q, new = qkv.split([heads.query_width, heads.cache_width], axis=1)
    paddle.scatter_(cache, paddle.to_tensor(starts + cursor.positions), new.astype(cache.dtype))
    # A shorter row repeats its last entry, masked, so that the cache's unwritten part is never read.
    steps, ends = np.arange(cursor.positions.max() + 1), cursor.positions[:, None]
    entries = paddle.gather(cache, paddle.to_tensor((starts[:, None] + np.minimum(steps, ends)).ravel()))
    k, v = entries.reshape([rows, len(steps), 2, heads.groups, heads.size]).transpose([2, 0, 3, 1, 4]).unbind()
    q, scale = q.reshape([rows, heads.groups, -1, heads.size]), heads.size**-0.5 if scale is None else scale
    weights = _weights(q, k, scale, (steps - ends)[:, None], True, bias)
    return (weights.reshape([rows, heads.groups, -1, len(steps)]) @ v).reshape([rows, -1])


def _log_sum_exp(logits: Tensor) -> Tensor:
    """On a CPU, F.log_softmax is quadratic in the class count, and logsumexp loses the small terms of a long row."""
    if not logits.place.is_cpu_place():
        return paddle.logsumexp(logits, axis=1)
    top = logits.detach().max(axis=1)
    return top + paddle.exp(logits - top.unsqueeze(1)).sum(axis=1, dtype="float64").log().astype("float32")


def token_losses(logits: Tensor, labels: Tensor, smoothing: float) -> TokenLosses:
    """(1 - smoothing) x the label's negative log-probability + smoothing x its mean over the classes."""
    with paddle.amp.auto_cast(False):
        logits = logits.astype("float32")
        log_total = _log_sum_exp(logits)
        nll = log_total - paddle.index_sample(logits, labels.unsqueeze(1)).squeeze(1)
        objective = (1 - smoothing) * nll + smoothing * (log_total - logits.mean(axis=1)) if smoothing else nll
        return TokenLosses(objective, nll, logits.detach().argmax(axis=1), None)


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float, scale: float | None) -> TokenLosses:
    """`token_losses`, and the gradient of `scale` x the summed objective unless that is None. May overwrite logits."""
    logits = logits.detach()
    if scale is None:
        return token_losses(logits, labels, smoothing)
    logits.stop_gradient = False
    with paddle.set_grad_enabled(True):
        objective, nll, best, _ = token_losses(logits, labels, smoothing)
        (gradient,) = paddle.grad(objective.sum() * scale, logits)
    return TokenLosses(objective.detach(), nll.detach(), best, gradient)


def sum_of_squares(tensors: Sequence[Tensor]) -> float:
    return float(sum(tensor.astype("float32").square().sum().astype("float64") for tensor in tensors))


@paddle.no_grad()
def adamw(states: Sequence[AdamState], step: AdamStep) -> None:
    """Scales the gradients by `clip`, applies AdamW, and sets the gradients to zero."""
    for state, rate, decay in zip(states, step.rates, step.decays, strict=True):
        g = state.gradient * step.clip
        first = step.beta1 * state.first + (1 - step.beta1) * g
        second = step.beta2 * state.second + (1 - step.beta2) * g * g
        direction = first / (1 - state.beta1_power) / (paddle.sqrt(second / (1 - state.beta2_power)) + step.epsilon)
        parameter = state.parameter * (1 - rate * decay) - rate * direction
        new = (parameter, g * 0, first, second, state.beta1_power * step.beta1, state.beta2_power * step.beta2)
        for target, value in zip(state, new, strict=True):
            paddle.assign(value, target)
