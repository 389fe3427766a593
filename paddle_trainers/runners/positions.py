"""What attention is told of the tokens' positions: rotary angles, or a bias by distance."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.models.block import RelativeBiasSpec, RotaryTables
from paddle_trainers.models.rope import Rope

Tensor: TypeAlias = paddle.Tensor


class RotaryAngles(NamedTuple):
    """Each token's cosines and sines, as [tokens, pairs]."""

    cos: Tensor
    sin: Tensor
    interleaved: bool


def rotary_angles(
    rotary: Rope | RotaryTables, positions: np.ndarray, row_lengths: np.ndarray, head_dim: int
) -> RotaryAngles:
    """`row_lengths` has the length of each token's row."""
    if isinstance(rotary, Rope):
        cos, sin = map(paddle.to_tensor, rotary.cos_and_sin(positions, row_lengths))
        return RotaryAngles(cos, sin, rotary.interleaved)
    index = paddle.to_tensor(positions)

    def look_up(table: Tensor) -> Tensor:
        rows = paddle.gather(table.reshape([-1, head_dim]), index)
        return rows[:, : head_dim // 2].contiguous()

    return RotaryAngles(look_up(rotary.cos), look_up(rotary.sin), interleaved=False)


def relative_bias(spec: RelativeBiasSpec, reach: int, *, causal: bool) -> Tensor:
    """[heads, 2 x reach + 1]: the bias where the key's position minus the query's is -reach, ..., reach."""
    offsets = paddle.arange(-reach, reach + 1, dtype="int64")
    num_buckets = spec.table.shape[0]
    if causal:
        distances = -paddle.minimum(offsets, paddle.zeros_like(offsets))
        buckets = _bucket_of(distances, num_buckets, spec.max_distance)
    else:  # the keys after the query have the second half of the buckets
        half = num_buckets // 2
        buckets = (offsets > 0).astype("int64") * half + _bucket_of(paddle.abs(offsets), half, spec.max_distance)
    return paddle.nn.functional.embedding(buckets, spec.table).t().contiguous()


def _bucket_of(distances: Tensor, num_buckets: int, max_distance: int) -> Tensor:
    """Half of the buckets hold one distance each. The others grow logarithmically, up to `max_distance`."""
    exact = num_buckets // 2
    fraction = paddle.log(distances.astype(paddle.get_default_dtype()) / exact) / math.log(max_distance / exact)
    far = exact + (fraction * (num_buckets - exact)).astype("int64")
    far = paddle.minimum(far, paddle.full_like(far, num_buckets - 1))
    return paddle.where(distances < exact, distances, far)
