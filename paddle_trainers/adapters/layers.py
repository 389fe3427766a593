"""A bottleneck and a fusion at one site. They run on the ops that they are given, and so on either path."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np
from scipy.special import ndtr, ndtri

from paddle_trainers.config.adapter_types import NON_LINEARITIES, BottleneckConfig, FusionConfig
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels
from paddle_trainers.kernels.projection import Projection
from paddle_trainers.models.tensors import assign

Tensor: TypeAlias = paddle.Tensor
F = paddle.nn.functional

_NORM_EPSILON = 1e-5
_VALUE_PENALTY = 0.01
_FIRST_TEMPERATURE = 50
_COOLING_PER_STEP = 0.05


class SiteContext(Protocol):
    """What a layer needs of the pass that it is in."""

    ops: Kernels

    def dropout(self, values: Tensor, rate: float) -> Tensor: ...

    def row_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean over its row."""


class SiteLayer(paddle.nn.Layer):
    """Its parameters are `NAME_weight` and `NAME_bias`, as in the saved files."""

    def __init__(self, dtype: paddle.dtype) -> None:
        super().__init__()
        self._parameter_dtype = dtype

    def _add(self, name: str, values: np.ndarray) -> None:
        zeros = paddle.nn.initializer.Constant(0)
        parameter = self.create_parameter(values.shape, dtype=self._parameter_dtype, default_initializer=zeros)
        assign(parameter, values.astype(np.float32))
        parameter.decays = values.ndim > 1  # whatever words the adapter's name puts in its path
        self.add_parameter(name, parameter)

    def _add_affine(self, name: str, weight: np.ndarray) -> None:
        self._add(f"{name}_weight", weight)
        self._add(f"{name}_bias", np.zeros(weight.shape[-1]))


def _linear(ops: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.linear(x, [Projection(weight, bias=bias)])


def _layer_norm(ops: Kernels, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    _, normed = ops.add_layer_norm(x, None, weight, bias, _NORM_EPSILON)
    return normed


def _first_weights(init: str, width: int, inner: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """The down and the up matrix."""
    if init == "mam_adapter":
        down = random.uniform(-1, 1, (width, inner)) / np.sqrt(width)
        up = np.zeros((inner, width))
    elif init == "houlsby":  # a normal that is cut at two standard deviations
        down = 0.01 * ndtri(random.uniform(ndtr(-2), ndtr(2), (width, inner)))
        up = 0.01 * ndtri(random.uniform(ndtr(-2), ndtr(2), (inner, width)))
    else:
        down = random.normal(0, 0.02, (width, inner))
        up = random.normal(0, 0.02, (inner, width))
    return down, up


class Bottleneck(SiteLayer):
    def __init__(
        self, config: BottleneckConfig, width: int, inner: int, dtype: paddle.dtype, random: np.random.RandomState
    ) -> None:
        super().__init__(dtype)
        self.config = config
        down, up = _first_weights(config.init_weights, width, inner, random)
        self._add_affine("down", down)
        self._add_affine("up", up)
        if config.ln_before:
            self._add_affine("norm_before", np.ones(width))
        if config.ln_after:
            self._add_affine("norm_after", np.ones(width))
        if config.use_gating:
            self._add_affine("gate", random.normal(0, 0.02, (width, 1)))
        if config.scaling == "channel":
            self._add("scaling", np.ones(width))
        elif config.scaling == "learned":
            self._add("scaling", np.ones(1))

    @staticmethod
    def weight_count(config: BottleneckConfig, width: int, inner: int) -> int:
        matrices = 2 * width * inner + inner + width
        norms = 2 * width * (config.ln_before + config.ln_after)
        gate = width + 1 if config.use_gating else 0
        scaling = {"channel": width, "learned": 1}.get(str(config.scaling), 0)
        return matrices + norms + gate + scaling

    def core(self, ops: Kernels, u: Tensor) -> Tensor:
        """A(u). A fusion takes this, without the dropout, the gate and the last norm."""
        config = self.config
        if config.ln_before:
            u = _layer_norm(ops, u, self.norm_before_weight, self.norm_before_bias)
        inner = _linear(ops, u, self.down_weight, self.down_bias)
        inner = ops.activate(inner, NON_LINEARITIES[config.non_linearity])
        y = _linear(ops, inner, self.up_weight, self.up_bias)
        if isinstance(config.scaling, str):
            return y * self.scaling
        return y if config.scaling == 1 else y * config.scaling

    def forward(self, context: SiteContext, u: Tensor) -> Tensor:
        ops = context.ops
        y = context.dropout(self.core(ops, u), self.config.dropout)
        if self.config.use_gating:
            gate = F.sigmoid(_linear(ops, u, self.gate_weight, self.gate_bias))
            y = y * context.row_mean(gate)
        if self.config.ln_after:
            y = _layer_norm(ops, y, self.norm_after_weight, self.norm_after_bias)
        return y


class Fusion(SiteLayer):
    def __init__(
        self,
        config: FusionConfig,
        width: int,
        attention_dropout: float,
        dtype: paddle.dtype,
        random: np.random.RandomState,
    ) -> None:
        super().__init__(dtype)
        self.config = config
        self.dropout_rate = attention_dropout if config.dropout_prob is None else config.dropout_prob
        self._add_affine("query", random.normal(0, 0.02, (width, width)))
        self._add_affine("key", random.normal(0, 0.02, (width, width)))
        if config.value:
            self._add("value_weight", np.where(np.eye(width), 1, 1e-6))
            self.value_weight.decays = False
        if config.temperature:
            self.register_buffer("steps", paddle.zeros([1], "float32"))  # optimizer steps, which the trainer counts

    @staticmethod
    def weight_count(config: FusionConfig, width: int) -> int:
        return 2 * (width * width + width) + (width * width if config.value else 0)

    def forward(self, context: SiteContext, u: Tensor, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The mixture of the members' outputs, and the attention weights as [tokens, members].

        q . (y K + b) is found as y . (q K') + q . b, and the value is taken after the sum, so that each matrix is
        applied once however many members there are.
        """
        ops = context.ops
        query = _linear(ops, u, self.query_weight, self.query_bias)
        query_times_key = ops.linear(query, [Projection(self.key_weight, transposed=True)])
        stacked = paddle.stack(outputs, axis=1)
        scores = (stacked * query_times_key.unsqueeze(1)).sum(-1) + query @ self.key_bias.unsqueeze(1)
        scores = context.dropout(scores, self.dropout_rate)
        if self.config.temperature:
            scores = scores / max(1, _FIRST_TEMPERATURE - _COOLING_PER_STEP * self.steps.item())
        weights = F.softmax(scores)
        mixed = paddle.bmm(weights.unsqueeze(1).astype(stacked.dtype), stacked).squeeze(1)
        if self.config.value:
            mixed = _linear(ops, mixed, self.value_weight)
        return mixed, weights

    def penalty(self) -> Tensor | None:
        """A loss on the value matrix's squared distance from the identity, if that matrix is being trained."""
        if not self.config.regularization or self.value_weight.stop_gradient:
            return None
        gap = self.value_weight.astype("float32") - paddle.eye(self.value_weight.shape[0], dtype="float32")
        return _VALUE_PENALTY * (gap * gap).sum()
