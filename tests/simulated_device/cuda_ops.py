"""Stand-ins for the operations that only CUDA has, with the arguments of `paddle._C_ops`.

Each asserts what the real kernel requires, as its source says, and then computes in float32. A forward call counts as
one kernel. Paddle's autograd supplies the backward pass, whose kernels count one by one.
"""

import functools

import numpy as np

from paddle_trainers.framework import paddle
from tests.simulated_device.counters import as_one_kernel

HALF = (paddle.float16, paddle.bfloat16)
F = paddle.nn.functional


def _kernel(*, always_cast=False):
    """Autocast gives an operation half-precision inputs at O2, and at O1 too if it is on the white list."""

    def decorate(function):
        @functools.wraps(function)
        def run(*arguments):
            with as_one_kernel():
                state = paddle.base.core._get_amp_attrs()
                level = state._amp_level
                levels = paddle.base.core.AmpLevel
                if level == levels.O2 or (level == levels.O1 and always_cast):
                    arguments = [_cast(argument, state._amp_dtype) for argument in arguments]
                with paddle.amp.auto_cast(False):
                    return function(*arguments)

        return run

    return decorate


def _cast(argument, dtype):
    is_float = isinstance(argument, paddle.Tensor) and argument.is_floating_point()
    return argument.astype(dtype) if is_float else argument


@_kernel()
def fused_rms_norm_ext(x, scale, epsilon):
    assert paddle.float16 not in (x.dtype, scale.dtype), "fused_rms_norm_ext has no float16 kernel"
    assert scale.shape == x.shape[-1:], "the scale must be as long as a row"
    wide = x.astype("float32")
    inverse = paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + epsilon)
    return (wide * inverse * scale.astype("float32")).astype(scale.dtype), inverse


@_kernel(always_cast=True)
def fused_rotary_position_embedding(q, k, v, sin, cos, position_ids, neox_style, time_major, base):
    batch, length, heads, head_dim = q.shape
    assert not (neox_style or time_major) and sin is not None and v is None, "this form has no stand-in"
    assert head_dim % 2 == 0, "head_dim must be even"
    assert sin.dtype == cos.dtype == q.dtype, "the tables must have the type of q"
    assert sin.shape == cos.shape == [1, sin.shape[1], 1, head_dim], "a table is [1, length, 1, head_dim]"
    assert k is None or (k.dtype == q.dtype and heads % k.shape[2] == 0), "k must have q's type, and divide its heads"
    if position_ids is None:
        assert sin.shape[1] == length, "without position_ids, the tables must be as long as q"
    else:
        assert position_ids.dtype == paddle.int64, "position_ids must be int64"
        assert position_ids.shape == [batch, length], "position_ids must be [batch, length]"
        assert length <= sin.shape[1] and int(position_ids.max()) < sin.shape[1], "the tables are too short"
        sin, cos = (paddle.gather(t[0], position_ids.flatten()).reshape([batch, length, 1, -1]) for t in (sin, cos))

    def rotated(x):
        wide = x.astype("float32")
        first, second = wide.chunk(2, -1)
        turned = paddle.concat([-second, first], -1)
        return (wide * cos.astype("float32") + turned * sin.astype("float32")).astype(x.dtype)

    return rotated(q), None if k is None else rotated(k), None


def _attend(q, k, v, visible, scale, dropout):
    """q, k and v are [batch, tokens, heads, head_dim], and `visible` is an array [batch or 1, queries, keys]."""
    batch, _, heads, head_dim = q.shape
    assert q.dtype in HALF and q.dtype == k.dtype == v.dtype, "flash attention takes float16 or bfloat16"
    assert head_dim % 8 == 0 and head_dim <= 256, "flash attention needs a head_dim of 8, 16, ..., 256"
    assert k.shape == v.shape and k.shape[3] == head_dim, "k and v must have one shape, and q's head_dim"
    assert heads % k.shape[2] == 0, "the key heads must divide the query heads"

    def by_head(x):
        wide = x.astype("float32").transpose([0, 2, 1, 3]).unsqueeze(2)
        return wide.tile([1, 1, heads // x.shape[2], 1, 1]).reshape([batch, heads, -1, head_dim])

    mask = paddle.to_tensor(np.where(visible, 0, -1e30).astype("float32")).unsqueeze(1)
    weights = F.softmax(paddle.matmul(by_head(q), by_head(k), transpose_y=True) * scale + mask)
    return (F.dropout(weights, dropout) @ by_head(v)).transpose([0, 2, 1, 3]).astype(q.dtype)


def _rows_and_distances(offsets, tokens, longest):
    """Each token's row, and how far it is from that row's end."""
    assert offsets.dtype == paddle.int32, "cu_seqlens must be int32"
    assert not offsets.place.is_cpu_place(), "cu_seqlens must be on the device"
    offsets = offsets.numpy()
    lengths = np.diff(offsets)
    assert offsets[0] == 0 and offsets[-1] == tokens, "cu_seqlens must run from 0 to the number of tokens"
    assert lengths.max() <= longest, "a row is longer than max_seqlen"
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return rows, offsets[rows + 1] - np.arange(tokens)


@_kernel()
def flash_attn_unpadded(q, k, v, q_offsets, k_offsets, seed, mask, most_q, most_k, scale, dropout, causal, *rest):
    """As in FlashAttention 2.1 and later, a causal row's queries stand at the end of its keys."""
    _, is_test, _ = rest
    assert mask is None and seed is None, "this form has no stand-in"
    assert q.ndim == 3, "q must be [tokens, heads, head_dim]"
    assert q_offsets.shape == k_offsets.shape, "there must be as many rows of keys as of queries"
    q_rows, q_distances = _rows_and_distances(q_offsets, q.shape[0], most_q)
    k_rows, k_distances = _rows_and_distances(k_offsets, k.shape[0], most_k)
    visible = q_rows[:, None] == k_rows
    if causal:
        visible &= q_distances[:, None] <= k_distances
    out = _attend(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), visible[None], scale, 0.0 if is_test else dropout)
    return out.squeeze(0), None


@_kernel(always_cast=True)
def flash_attn(q, k, v, seed, mask, dropout, causal, return_softmax, is_test, rng_name):
    assert not (causal and mask is not None), "flash attention takes a mask or is_causal, and not both"
    queries = q.shape[1]
    keys = k.shape[1]
    if mask is None:
        visible = np.tri(queries, keys, keys - queries if causal else keys, dtype=bool)[None]
    else:
        assert mask.dtype == q.dtype and mask.shape[1:] == [1, queries, keys], "the mask is [batch, 1, queries, keys]"
        visible = mask.astype("float32").numpy()[:, 0] == 0
    return _attend(q, k, v, visible, q.shape[3] ** -0.5, 0.0 if is_test else dropout), None, None, None


@_kernel()
def flashmask_attention(q, k, v, row_ends, seed, dropout, causal, return_softmax, is_test, rng_name):
    """`row_ends` has, for each key, the first query that no longer sees it."""
    batch, length = q.shape[:2]
    assert causal, "this form has no stand-in"
    assert row_ends.dtype == paddle.int32, "startend_row_indices must be int32"
    assert row_ends.shape == [batch, 1, length, 1], "startend_row_indices must be [batch, 1, keys, 1]"
    visible = np.tri(length, dtype=bool) & (np.arange(length)[:, None] < row_ends.numpy()[..., 0])
    return _attend(q, k, v, visible, q.shape[3] ** -0.5, 0.0 if is_test else dropout), None, None, None


OPERATIONS = (fused_rms_norm_ext, fused_rotary_position_embedding, flash_attn_unpadded, flash_attn, flashmask_attention)
