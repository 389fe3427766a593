"""NEFTune: uniform noise on the embedded tokens, of size alpha / sqrt(row length x width)."""

import numpy as np

from paddle_trainers.data.batching.unpadded import UnpaddedBatch
from paddle_trainers.framework import paddle
from paddle_trainers.runners.transformer import TransformerStack


def add_noise(embedded: paddle.Tensor, row_lengths: np.ndarray, alpha: float) -> paddle.Tensor:
    """`row_lengths` has the length of each token's row, and broadcasts against `embedded`."""
    width = embedded.shape[-1]
    size = paddle.to_tensor(alpha / np.sqrt(np.maximum(row_lengths, 1) * width), dtype="float32")
    noise = paddle.uniform(embedded.shape, "float32") * size
    return embedded + noise.astype(embedded.dtype)


def embed_with_noise(decoder: TransformerStack, rows: UnpaddedBatch, alpha: float) -> paddle.Tensor:
    """The fast path's embedded tokens, with no noise if `alpha` is 0."""
    embedded = decoder.embed(rows.ids, rows.positions)
    if not alpha:
        return embedded
    return add_noise(embedded, np.repeat(rows.lengths, rows.lengths)[:, None], alpha)
