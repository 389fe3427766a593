"""The layers between a backbone's final states and a task's outputs."""

from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.tensors import assign

Tensor: TypeAlias = paddle.Tensor
nn, F = paddle.nn, paddle.nn.functional


class Dense(paddle.nn.Linear):
    """A head is trained whole, so its layers are of a class that LoRA leaves alone."""


def unit_length(vectors: Tensor) -> Tensor:
    return vectors * paddle.rsqrt((vectors * vectors).sum(-1, keepdim=True).clip(min=1e-24))


class Head(paddle.nn.Layer):
    """Takes rows laid end to end. As in transformers, a causal model's pooled head has no bias in its last layer."""

    def __init__(self, spec: HeadSpec, config: Any, *, causal: bool, seed: int = 0) -> None:
        super().__init__()
        self.spec, width, random = spec, config.hidden_size, np.random.RandomState(seed)
        rates = (getattr(config, name, None) for name in ("classifier_dropout", "hidden_dropout_prob"))
        self.dropout = 0.0 if spec.kind == "span" else next((rate for rate in rates if rate is not None), 0.0)
        self.layers = nn.LayerList([Dense(width, width) for _ in range(spec.depth - 1)])
        if spec.depth:
            self.layers.append(Dense(width, spec.outputs, bias_attr=None if spec.has_bias(causal) else False))
        for layer in self.layers:
            assign(layer.weight, random.normal(0, 0.02, layer.weight.shape))

    def reads(self, lengths: np.ndarray) -> np.ndarray | None:
        """Which tokens' states `forward` takes; None for all."""
        if self.spec.per_token or self.spec.pooling in ("mean", "max"):
            return None
        return np.cumsum(lengths) - (lengths if self.spec.pooling == "cls" else 1)

    def _pooled(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        if self.spec.per_token or self.spec.pooling in ("cls", "last"):
            return states
        if self.spec.pooling == "max":
            return paddle.stack([row.amax(axis=0) for row in states.split(lengths.tolist())])
        shares = np.repeat(np.diag(1 / lengths).astype(np.float32), lengths, axis=1)
        return paddle.to_tensor(shares).astype(states.dtype) @ states

    def forward(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        x = self._pooled(states, lengths)
        for number, layer in enumerate(self.layers):
            x = paddle.tanh(x) if number else x
            x = layer(F.dropout(x, self.dropout) if self.training and self.dropout else x)
        return unit_length(x.astype("float32")) if self.spec.kind == "embedding" else x
