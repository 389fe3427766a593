"""A bottleneck and a fusion at one site. They run on the operations that they are given, and so on either path."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.special import ndtr, ndtri

from paddle_trainers.config.adapter_types import NON_LINEARITIES, BottleneckConfig, FusionConfig
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels
from paddle_trainers.kernels.operands import Projection
from paddle_trainers.models.tensors import assign

Tensor: TypeAlias = paddle.Tensor
F = paddle.nn.functional
PENALTY = 0.01
_EPSILON, _ZEROS = 1e-5, paddle.nn.initializer.Constant(0)


class Context(NamedTuple):
    """What a layer needs of the pass that it is in."""

    ops: Kernels
    drop: Callable[[Tensor, float], Tensor]
    row_mean: Callable[[Tensor], Tensor]  # gives each token the mean over its row


class _Part(paddle.nn.Layer):
    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self._weight_type = dtype

    def _add(self, name: str, values: np.ndarray) -> None:
        parameter = self.create_parameter(values.shape, None, self._weight_type, default_initializer=_ZEROS)
        assign(parameter, values.astype(np.float32))
        parameter.decays = values.ndim > 1  # whatever words the adapter's name puts in its path
        self.add_parameter(name, parameter)

    def _add_affine(self, name: str, weight: np.ndarray) -> None:
        self._add(f"{name}_weight", weight)
        self._add(f"{name}_bias", np.zeros(weight.shape[-1]))

    def _linear(self, ops: Kernels, name: str, x: Tensor) -> Tensor:
        return ops.linear(x, [Projection(getattr(self, f"{name}_weight"), bias=getattr(self, f"{name}_bias", None))])


def _drawn(init: str, random: np.random.RandomState, width: int, inner: int) -> list[np.ndarray]:
    """The down and the up matrix."""
    shapes = (width, inner), (inner, width)
    if init == "mam_adapter":
        return [random.uniform(-1, 1, shapes[0]) / np.sqrt(width), np.zeros(shapes[1])]
    if init == "houlsby":  # a normal that is cut at two standard deviations
        return [0.01 * ndtri(random.uniform(ndtr(-2), ndtr(2), shape)) for shape in shapes]
    return [random.normal(0, 0.02, shape) for shape in shapes]


class Bottleneck(_Part):
    def __init__(
        self, config: BottleneckConfig, width: int, inner: int, dtype: Any, random: np.random.RandomState
    ) -> None:
        super().__init__(dtype)
        self.config = config
        for name, weight in zip(("down", "up"), _drawn(config.init_weights, random, width, inner), strict=True):
            self._add_affine(name, weight)
        for name in ["norm_before"] * config.ln_before + ["norm_after"] * config.ln_after:
            self._add_affine(name, np.ones(width))
        if config.use_gating:
            self._add_affine("gate", random.normal(0, 0.02, (width, 1)))
        if isinstance(config.scaling, str):
            self._add("scaling", np.ones(width if config.scaling == "channel" else 1))

    def _normed(self, ops: Kernels, name: str, x: Tensor) -> Tensor:
        return ops.add_layer_norm(x, None, getattr(self, f"{name}_weight"), getattr(self, f"{name}_bias"), _EPSILON)[1]

    def core(self, ops: Kernels, u: Tensor) -> Tensor:
        """A(u). A fusion takes this, without the dropout, the gate and the last norm."""
        config = self.config
        narrow = self._linear(ops, "down", self._normed(ops, "norm_before", u) if config.ln_before else u)
        y = self._linear(ops, "up", ops.activate(narrow, NON_LINEARITIES[config.non_linearity]))
        return y if config.scaling == 1 else y * getattr(self, "scaling", config.scaling)

    def forward(self, context: Context, u: Tensor) -> Tensor:
        y = context.drop(self.core(context.ops, u), self.config.dropout)
        if self.config.use_gating:
            y = y * context.row_mean(F.sigmoid(self._linear(context.ops, "gate", u)))
        return self._normed(context.ops, "norm_after", y) if self.config.ln_after else y


class Fusion(_Part):
    def __init__(
        self, config: FusionConfig, width: int, rate: float, dtype: Any, random: np.random.RandomState
    ) -> None:
        """`rate` is the model's attention dropout."""
        super().__init__(dtype)
        self.config, self.rate = config, rate if config.dropout_prob is None else config.dropout_prob
        for name in ("query", "key"):
            self._add_affine(name, random.normal(0, 0.02, (width, width)))
        if config.value:
            self._add("value_weight", np.where(np.eye(width), 1, 1e-6))
            self.value_weight.decays = False
        if config.temperature:
            self.register_buffer("steps", paddle.zeros([1], "float32"))

    def forward(self, context: Context, u: Tensor, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The mixture, and the attention weights as [tokens, members].

        q . (y K + b) is found as y . (q K') + q . b, and the value is taken after the sum, so that each matrix is
        applied once however many members there are.
        """
        query = self._linear(context.ops, "query", u)
        probe = context.ops.linear(query, [Projection(self.key_weight, transposed=True)])
        stacked = paddle.stack(outputs, axis=1)
        scores = (stacked * probe.unsqueeze(1)).sum(-1) + query @ self.key_bias.unsqueeze(1)
        scores = context.drop(scores, self.rate)
        weights = F.softmax(scores / max(1, 50 - 0.05 * self.steps.item()) if self.config.temperature else scores)
        mixed = paddle.bmm(weights.unsqueeze(1).astype(stacked.dtype), stacked).squeeze(1)
        return self._linear(context.ops, "value", mixed) if self.config.value else mixed, weights

    def penalty(self) -> Tensor | None:
        """PENALTY x the summed squares of the value matrix's distance from the identity, if that is being trained."""
        if not self.config.regularization or self.value_weight.stop_gradient:
            return None
        gap = self.value_weight.astype("float32") - paddle.eye(self.value_weight.shape[0], dtype="float32")
        return PENALTY * (gap * gap).sum()
