"""The layers that hold frozen weights in few bits. Each computes what a float32 layer with the same values would."""

from dataclasses import asdict, replace
from functools import partial

from paddle_trainers.config.quantization import Quantization
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.projection import Projection, ProjectionLayer
from paddle_trainers.models.block import head_projection
from paddle_trainers.models.decoder.layers import LMHead


def _forward(projection: Projection, x: paddle.Tensor) -> paddle.Tensor:
    y = projection.matmul(x)
    return y if projection.bias is None else y + projection.bias.astype(y.dtype)


class Bfloat16Linear(ProjectionLayer):
    """Takes over a linear layer whose weight is bfloat16, on a CPU."""

    weight: paddle.Tensor
    bias: paddle.Tensor | None

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias

    def projection(self) -> Projection:
        return Projection(self.weight, bias=self.bias)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return _forward(self.projection(), x)


class QuantizedLinear(ProjectionLayer):
    """Its codes and scales are neither parameters nor buffers, so nothing casts, trains or saves them."""

    bias: paddle.Tensor | None

    def __init__(self, stored: Projection, bias: paddle.Tensor | None, quantization: Quantization) -> None:
        super().__init__()
        self.stored = stored
        self.weight = None
        self.bias = bias
        self.quantization = quantization

    def projection(self) -> Projection:
        return replace(self.stored, bias=self.bias)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return _forward(self.projection(), x)


def widen_embedding(embedding: nn.Embedding) -> None:
    """Makes a bfloat16 table give float32 rows."""
    embedding.forward = partial(_embedding_forward, embedding)


def _embedding_forward(embedding: nn.Embedding, ids: paddle.Tensor) -> paddle.Tensor:
    return nn.Embedding.forward(embedding, ids).astype("float32")


def widen_head(lm_head: nn.Layer) -> None:
    """Makes a causal language model's bfloat16 head take float32 states."""
    lm_head.forward = partial(_head_forward, lm_head)


def _head_forward(lm_head: nn.Layer, x: paddle.Tensor, tensor_parallel_output: bool | None = None) -> paddle.Tensor:
    products = head_projection(lm_head).matmul(x)
    return lm_head.finish(products) if isinstance(lm_head, LMHead) else products


def quantization_of(model: nn.Layer) -> Quantization | None:
    """Of the model's linear layers, also under LoRA."""
    bases = (getattr(layer, "base", layer) for layer in model.sublayers(include_self=True))
    return next((base.quantization for base in bases if isinstance(base, QuantizedLinear)), None)


def quantization_record(model: nn.Layer) -> dict[str, object]:
    """What a folder of adapters says of its base, so that it is loaded as it was trained. Empty if unquantized."""
    quantization = quantization_of(model)
    return {"quantization": asdict(quantization)} if quantization else {}
