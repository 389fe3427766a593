"""The layers between a backbone's final states and a task's outputs."""

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.transformers import PretrainedConfig

from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.tensors import assign


class Dense(paddle.nn.Linear):
    """A head is trained whole, so its layers are of a class that LoRA leaves alone."""


def unit_length(vectors: paddle.Tensor) -> paddle.Tensor:
    squared_lengths = (vectors * vectors).sum(-1, keepdim=True)
    return vectors * paddle.rsqrt(squared_lengths.clip(min=1e-24))


class Head(paddle.nn.Layer):
    """Takes rows laid end to end. As in transformers, a causal model's pooled head has no bias in its last layer."""

    def __init__(self, spec: HeadSpec, config: PretrainedConfig, *, causal: bool, seed: int = 0) -> None:
        super().__init__()
        self.spec = spec
        self.dropout = _dropout_rate(spec, config)
        width = config.hidden_size
        self.layers = paddle.nn.LayerList([Dense(width, width) for _ in range(spec.depth - 1)])
        if spec.depth:
            self.layers.append(Dense(width, spec.outputs, bias_attr=None if spec.has_bias(causal) else False))
        random = np.random.RandomState(seed)
        for layer in self.layers:
            assign(layer.weight, random.normal(0, 0.02, layer.weight.shape))

    def reads(self, lengths: np.ndarray) -> np.ndarray | None:
        """Which tokens' states `forward` takes; None for all."""
        if self.spec.per_token or self.spec.pooling in ("mean", "max"):
            return None
        row_ends = np.cumsum(lengths)
        return row_ends - lengths if self.spec.pooling == "cls" else row_ends - 1

    def _pool(self, states: paddle.Tensor, lengths: np.ndarray) -> paddle.Tensor:
        if self.spec.per_token or self.spec.pooling in ("cls", "last"):
            return states
        if self.spec.pooling == "max":
            return paddle.stack([row.amax(axis=0) for row in states.split(lengths.tolist())])
        # [rows, tokens], with 1 / length at each row's own tokens.
        averaging = np.repeat(np.diag(1 / lengths).astype(np.float32), lengths, axis=1)
        return paddle.to_tensor(averaging).astype(states.dtype) @ states

    def forward(self, states: paddle.Tensor, lengths: np.ndarray) -> paddle.Tensor:
        x = self._pool(states, lengths)
        for number, layer in enumerate(self.layers):
            if number > 0:
                x = paddle.tanh(x)
            if self.training and self.dropout:
                x = paddle.nn.functional.dropout(x, self.dropout)
            x = layer(x)
        if self.spec.kind == "embedding":
            return unit_length(x.astype("float32"))
        return x


def _dropout_rate(spec: HeadSpec, config: PretrainedConfig) -> float:
    if spec.kind == "span":
        return 0.0
    for key in ("classifier_dropout", "hidden_dropout_prob"):
        rate = getattr(config, key, None)
        if rate is not None:
            return rate
    return 0.0
