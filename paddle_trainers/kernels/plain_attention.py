"""The references of the attention ops, in plain Paddle. Rows of similar length run as one padded batch."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import AttentionHeads, AttentionOptions, CacheCursor, Spans

Tensor: TypeAlias = paddle.Tensor
F = paddle.nn.functional

_FEW_KEYS = 128  # tiles with no more keys than this share one batch, however they differ


def hashed_dropout(x: Tensor, rate: float, seed: int, make_counters: Callable[[], np.ndarray]) -> Tensor:
    """On a CPU a hash of (seed, counter) is the mask, so that a backward pass can make it again without storing it."""
    if not rate or not x.place.is_cpu_place():
        return F.dropout(x, rate)
    bits = make_counters().astype(np.uint32)
    for salt in (0, seed, 0):
        bits = (bits ^ (bits >> 16) ^ np.uint32(salt)) * np.uint32(0x45D9F3B)
    kept = (bits ^ (bits >> 16)) >= int(rate * 2**32)
    return x * paddle.to_tensor(kept.reshape(x.shape) * np.float32(1 / (1 - rate)), dtype=x.dtype)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else paddle.tanh(x / cap) * cap


class _Tiles(NamedTuple):
    """A batch of tiles. A tile is some queries of one row, and the keys that any of them sees.

    Each tensor is [tiles, queries] or [tiles, keys]. A short tile is padded with its last query and its last key.
    """

    query_tokens: Tensor  # their numbers among all the tokens
    key_tokens: Tensor
    query_positions: Tensor  # within their row
    key_positions: Tensor
    is_real_key: Tensor


def _padded_runs(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A row for each run of consecutive numbers. A short one repeats its last."""
    return starts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)


@lru_cache(maxsize=8)
def _tiling(queries: Spans, keys: Spans, causal: bool, window: int | None) -> tuple[list[_Tiles], Tensor]:
    """The batches, and each query's place among their padded queries. Made once for all the layers.

    A tile is a whole row; or a window's length of its queries, which keeps the work in proportion to the window. The
    key counts within a batch differ by a factor of 2 at most.
    """
    tile_length = window or int(queries.lengths.max())
    tiles_per_row = -(-queries.lengths // tile_length)
    rows = np.repeat(np.arange(len(tiles_per_row)), tiles_per_row)
    skipped = (np.arange(len(rows)) - (tiles_per_row.cumsum() - tiles_per_row)[rows]) * tile_length
    query_counts = np.minimum(tile_length, queries.lengths[rows] - skipped)
    first_queries = skipped + causal * (keys.lengths - queries.lengths)[rows]
    first_keys = np.maximum(0, first_queries + 1 - window) if window else np.zeros_like(rows)
    key_counts = (first_queries + query_counts if causal else keys.lengths[rows]) - first_keys

    size_classes = np.log2(max(key_counts.max(), _FEW_KEYS) / np.maximum(key_counts, _FEW_KEYS)).astype(int)
    batches = []
    all_query_tokens = []
    for size_class in np.unique(size_classes):
        members = size_classes == size_class
        query_tokens = _padded_runs((queries.offsets[rows] + skipped)[members], query_counts[members])
        query_positions = _padded_runs(first_queries[members], query_counts[members])
        key_positions = _padded_runs(first_keys[members], key_counts[members])
        key_tokens = keys.offsets[rows[members], None] + key_positions
        is_real_key = np.arange(key_positions.shape[1]) < key_counts[members, None]
        arrays = [query_tokens, key_tokens, query_positions, key_positions, is_real_key]
        batches.append(_Tiles(*map(paddle.to_tensor, arrays)))
        all_query_tokens.append(query_tokens.ravel())
    _, places = np.unique(np.concatenate(all_query_tokens), return_index=True)
    return batches, paddle.to_tensor(places)


def _score_offsets(tiles: _Tiles, options: AttentionOptions, bias: Tensor | None) -> Tensor:
    """What is added to the scores [tiles, heads, queries, keys]: the bias, and minus infinity for a hidden key."""
    distances = tiles.key_positions.unsqueeze(1) - tiles.query_positions.unsqueeze(2)
    visible = tiles.is_real_key.unsqueeze(1)
    if options.causal:
        visible = visible & (distances <= 0)
    if options.window is not None:
        visible = visible & (distances > -options.window)
    offsets = visible.astype("float32").log().unsqueeze(1)
    if bias is None:
        return offsets
    reach = bias.shape[1] // 2
    columns = paddle.gather(bias.T.astype("float32"), distances.clip(-reach, reach).flatten() + reach)
    return offsets + columns.reshape([*distances.shape, -1]).transpose([0, 3, 1, 2])


def _attend_in_tiles(
    q: Tensor,
    kv: Tensor,
    tiles: _Tiles,
    heads: AttentionHeads,
    options: AttentionOptions,
    offsets: Tensor,
    most_keys: int,
) -> Tensor:
    """softmax(cap(scale q k') + offsets) v, with a row for each padded query."""
    num_heads, num_kv_heads, head_dim = heads
    count, query_count = tiles.query_tokens.shape
    key_count = tiles.key_tokens.shape[1]
    q = paddle.gather(q, tiles.query_tokens.flatten()).reshape([count, query_count, num_heads, head_dim])
    grouped_q = q.transpose([0, 2, 1, 3]).reshape([count, num_kv_heads, -1, head_dim])
    kv = paddle.gather(kv, tiles.key_tokens.flatten()).reshape([count, key_count, 2, num_kv_heads, head_dim])
    k, v = kv.transpose([2, 0, 3, 1, 4]).unbind()

    scores = paddle.matmul(grouped_q * options.scale, k, transpose_y=True).astype("float32")
    scores = soft_cap(scores, options.cap).reshape([count, num_heads, query_count, key_count])
    weights = F.softmax(scores + offsets).astype(k.dtype)

    def dropout_counters() -> np.ndarray:
        """Each weight's index in [tokens, heads, most_keys], as in attention.cc."""
        rows = tiles.query_tokens.numpy()[:, None, :] * num_heads + np.arange(num_heads)[:, None]
        return rows[..., None] * most_keys + tiles.key_positions.numpy()[:, None, None, :]

    weights = hashed_dropout(weights, options.dropout, options.seed, dropout_counters)
    out = weights.reshape([count, num_kv_heads, -1, key_count]) @ v
    return (
        out.reshape([count, num_heads, query_count, head_dim]).transpose([0, 2, 1, 3]).reshape([-1, heads.query_width])
    )


def general_attention(
    q: Tensor,
    kv: Tensor,
    queries: Spans,
    keys: Spans,
    heads: AttentionHeads,
    options: AttentionOptions,
    bias: Tensor | None = None,
) -> Tensor:
    """Each row's queries attend to that row's keys; a group of query heads shares one key head and one value head.

    `kv` holds a token's key heads, then its value heads. `bias` [heads, 2 x reach + 1] is added to the scores, by
    reach + the key's position minus the query's; beyond the reach its outermost column counts.
    """
    most_keys = int(keys.lengths.max())
    batches, places = _tiling(queries, keys, options.causal, options.window)
    outputs = []
    for tiles in batches:
        offsets = _score_offsets(tiles, options, bias)
        outputs.append(_attend_in_tiles(q, kv, tiles, heads, options, offsets, most_keys))
    return paddle.gather(paddle.concat(outputs), places)


def attention(qkv: Tensor, spans: Spans, heads: AttentionHeads, options: AttentionOptions) -> Tensor:
    """Self-attention within each row."""
    q, kv = qkv.split([heads.query_width, heads.kv_width], axis=1)
    return general_attention(q, kv, spans, spans, heads, options)


def cached_attention(
    qkv: Tensor,
    cache: Tensor,
    cursor: CacheCursor,
    heads: AttentionHeads,
    options: AttentionOptions,
    bias: Tensor | None = None,
) -> Tensor:
    """One new token a row: stores its key and value at the cursor, and attends to its sequence up to there.

    `options` are causal, and their dropout is not applied.
    """
    _, num_kv_heads, head_dim = heads
    rows = qkv.shape[0]
    q, new_kv = qkv.split([heads.query_width, heads.kv_width], axis=1)
    _, new_entries = cursor.on_device
    paddle.scatter_(cache, new_entries, new_kv.astype(cache.dtype))

    entries, mask = cursor.view(options.window)
    key_count = entries.shape[1]
    kv = paddle.gather(cache, entries.flatten())
    k, v = kv.reshape([rows, key_count, 2, num_kv_heads, head_dim]).transpose([2, 0, 3, 1, 4]).unbind()

    grouped_q = q.reshape([rows, num_kv_heads, -1, head_dim])
    scores = paddle.matmul(grouped_q * options.scale, k, transpose_y=True).astype("float32")
    scores = soft_cap(scores, options.cap).reshape([rows, -1, key_count])
    if bias is not None:
        reach = bias.shape[1] // 2
        columns = paddle.arange(reach + 1 - key_count, reach + 1, dtype="int64").clip(min=0)
        scores = scores + paddle.gather(bias, columns, axis=1).astype("float32")
    weights = F.softmax(scores + mask.unsqueeze(1)).astype(k.dtype)
    return (weights.reshape([rows, num_kv_heads, -1, key_count]) @ v).reshape([rows, -1])
