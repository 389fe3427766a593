"""LoRA: a frozen matrix W gains the trained term scale x A B, with A and B of low rank.

DoRA also gives each column of W + scale A B a trained length, `lora_magnitude`.
"""

import math
from functools import partial
from typing import TypeAlias

import numpy as np

from paddle_trainers.adapters.stand_in import StandIn, finished, new_parameter, projection_in
from paddle_trainers.config.adapter_types import LoraConfig
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.kernels.projection import LoraTerm, Projection, ProjectionLayer
from paddle_trainers.models.block import EmbeddingSpec, describe_embedding
from paddle_trainers.models.tensors import to_array

Tensor: TypeAlias = paddle.Tensor
LORA_WEIGHTS = ("lora_A", "lora_B", "lora_magnitude")
_SMALLEST_SQUARE = 1e-24  # keeps a column of zeros from being divided by its length


class LoraLayer(StandIn):
    """`config` is the whole adapter's, and `own` is that with this layer's rank and alpha."""

    def __init__(self, base: nn.Layer, config: LoraConfig, own: LoraConfig, random: np.random.RandomState) -> None:
        super().__init__(base)
        self.config = config
        self.own = own
        frozen = self.frozen_projection()
        a, b = self._first_matrices(frozen.in_features, frozen.out_features, random)
        self.lora_A = new_parameter(a, frozen.dtype)
        self.lora_B = new_parameter(b, frozen.dtype, config.plus_scale)
        if config.use_dora:
            weight = to_array(frozen.dense_weight())
            self._frozen_squares = np.einsum("ij,ij->j", weight, weight, dtype=np.float64, casting="unsafe")
            self.lora_magnitude = new_parameter(np.sqrt(self._frozen_squares), frozen.dtype)

    def frozen_projection(self) -> Projection:
        raise NotImplementedError

    def _first_matrices(self, rows: int, columns: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """A and B, one of which is zero."""
        raise NotImplementedError

    def lora_weights(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in LORA_WEIGHTS if hasattr(self, name)}

    def _inverse_lengths(self) -> Tensor:
        """1 / |w + scale A b| for each column w of W and b of B. As in the DoRA paper, it has no gradient.

        The square is |w|^2 + (2 A'w + A'A scale b) . scale b, which costs as much as `rank` tokens and builds no matrix
        of W's size.
        """
        frozen = self.frozen_projection()
        frozen.bias = None
        with paddle.no_grad(), paddle.amp.auto_cast(False):
            a = self.lora_A.astype("float32")
            b = self.lora_B.astype("float32") * self.own.scale
            a_times_w = kernels_for(frozen.dtype).linear(self.lora_A.T.contiguous(), [frozen]).astype("float32")
            added = ((2 * a_times_w + paddle.matmul(a, a, transpose_x=True) @ b) * b).sum(0)
            squares = paddle.to_tensor(self._frozen_squares.astype(np.float32)) + added
            return paddle.rsqrt(squares.clip(min=_SMALLEST_SQUARE))

    def _rescaled(self, y: Tensor, inverse_lengths: Tensor) -> Tensor:
        return y * (self.lora_magnitude.astype("float32") * inverse_lengths).astype(y.dtype)

    def merged_weight(self) -> np.ndarray:
        """The one matrix that computes the same, in float32, as [in, out]."""
        a = to_array(self.lora_A).astype(np.float32)
        b = to_array(self.lora_B).astype(np.float32)
        merged = np.float32(self.own.scale) * (a @ b)
        merged += to_array(self.frozen_projection().dense_weight()).astype(np.float32, copy=False)
        if self.config.use_dora:
            merged *= to_array(self.lora_magnitude).astype(np.float32) * self._inverse_lengths().numpy()
        return merged


class LoraLinear(LoraLayer, ProjectionLayer):
    """Stands in for a linear layer, however that stores its weight, or for a language model's head."""

    def frozen_projection(self) -> Projection:
        return projection_in(self.base)

    def _first_matrices(self, rows: int, columns: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        a = random.uniform(-1, 1, (rows, self.own.rank)).astype(np.float32) / math.sqrt(rows)
        return a, np.zeros((self.own.rank, columns))

    def forward(self, x: Tensor, **_: object) -> Tensor:
        """Some of PaddleNLP's models give their head an option of tensor parallelism."""
        frozen = self.frozen_projection()
        dropped = nn.functional.dropout(x, self.config.dropout, training=self.training)
        y = frozen.matmul(x) + (dropped @ self.lora_A * self.own.scale) @ self.lora_B
        if self.config.use_dora:
            y = self._rescaled(y, self._inverse_lengths())
        return finished(self.base, _with_bias(y, frozen.bias))

    def projection(self) -> Projection:
        projection = self.frozen_projection()
        dropout = self.config.dropout if self.training else 0.0
        projection.lora = LoraTerm.for_one_pass(self.lora_A, self.lora_B, self.own.scale, dropout)
        if self.config.use_dora:
            projection.epilogue = partial(self._dora_epilogue, self._inverse_lengths(), projection.bias)
            projection.bias = None
        return projection

    def _dora_epilogue(self, inverse_lengths: Tensor, bias: Tensor | None, x: Tensor, y: Tensor) -> Tensor:
        return _with_bias(self._rescaled(y, inverse_lengths), bias)


class LoraEmbedding(LoraLayer, ProjectionLayer):
    """Stands in for a table of tokens, which projects one-hot rows. As in peft, A starts at zero and has no dropout."""

    def frozen_projection(self) -> Projection:
        return Projection(describe_embedding(self.base).tokens)

    def _first_matrices(self, rows: int, columns: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros((rows, self.own.rank)), random.normal(size=(self.own.rank, columns))

    def forward(self, ids: Tensor) -> Tensor:
        return self._adapted(self._inverse_lengths() if self.config.use_dora else None, ids, self.base(ids))

    def describe(self) -> EmbeddingSpec:
        spec = describe_embedding(self.base)
        spec.epilogue = partial(self._adapted, self._inverse_lengths() if self.config.use_dora else None)
        return spec

    def _adapted(self, inverse_lengths: Tensor | None, ids: np.ndarray | Tensor, rows: Tensor) -> Tensor:
        indices = ids if isinstance(ids, paddle.Tensor) else paddle.to_tensor(ids)
        low_rank = nn.functional.embedding(indices, self.lora_A) * self.own.scale
        rows = rows + (low_rank @ self.lora_B).astype(rows.dtype)
        return rows if inverse_lengths is None else self._rescaled(rows, inverse_lengths)


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.astype(y.dtype)
