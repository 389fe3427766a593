"""The weights that the `linear` op takes. Only this module and that op know how a linear layer's weight is stored.

A `Projection` holds a dense tensor. Another format is a subclass that overrides what reads the weight (quantized.py has
two), and a `ProjectionLayer` that holds it in the model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.peft.lora import LoRALinear

from paddle_trainers.kernels.native import Matrix, dense_matrix, element_count

Tensor: TypeAlias = paddle.Tensor


def compute_dtype(weight: Tensor) -> paddle.dtype:
    """Of the activations that a weight meets. On a CPU, bfloat16 is only a way to store a frozen one."""
    dtype = weight.dtype
    return paddle.float32 if dtype == paddle.bfloat16 and weight.place.is_cpu_place() else dtype


def activation_dtype(precision: str) -> str:
    """Of the activations under this mixed precision. On a CPU, bfloat16 stays within the kernels."""
    return "float32" if precision == "bfloat16" and paddle.get_device() == "cpu" else precision


class LoraTerm(NamedTuple):
    """The term `scale` x dropout(x) a b that LoRA adds. `seed` decides the dropout mask."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float = 0.0
    seed: int = 0

    @classmethod
    def for_one_pass(cls, a: Tensor, b: Tensor, scale: float, dropout: float) -> "LoraTerm":
        """With dropout, this draws the seed from NumPy's global generator."""
        return cls(a, b, scale, dropout, int(np.random.randint(2**31))) if dropout else cls(a, b, scale)


@dataclass(slots=True, eq=False)
class Projection:
    """x W + lora(x) + bias, with W stored as [in, out], or as [out, in] when `transposed`."""

    weight: Tensor
    transposed: bool = False
    lora: LoraTerm | None = None
    bias: Tensor | None = None
    # From x and the sum above to the layer's output, in plain Paddle. `Kernels.project` runs it, and `linear` does not.
    epilogue: Callable[[Tensor, Tensor], Tensor] | None = None

    @property
    def in_features(self) -> int:
        return self.weight.shape[1 if self.transposed else 0]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0 if self.transposed else 1]

    @property
    def dtype(self) -> paddle.dtype:
        """Of the inputs and the outputs."""
        return compute_dtype(self.weight)

    def dense_weight(self) -> Tensor:
        """W as [in, out], in `dtype`."""
        weight = self.weight.astype(self.dtype)
        return weight.T if self.transposed else weight

    def matmul(self, x: Tensor) -> Tensor:
        """x W in plain Paddle."""
        if self.weight.dtype == self.dtype:
            return paddle.matmul(x, self.weight, transpose_y=self.transposed)
        return _ExpandedProduct.apply(x, self)

    def cpu_matrix(self) -> Matrix:
        """W as the CPU kernel reads it."""
        return dense_matrix(self.weight, self.transposed)

    def parameters(self) -> list[Tensor]:
        parameters = [self.weight]
        if self.lora is not None:
            parameters += [self.lora.a, self.lora.b]
        if self.bias is not None:
            parameters.append(self.bias)
        return parameters


class _ExpandedProduct(paddle.autograd.PyLayer):
    """Expands a frozen weight again for the backward pass, so that no expanded copy is kept."""

    @staticmethod
    def forward(ctx: paddle.autograd.PyLayerContext, x: Tensor, projection: Projection) -> Tensor:
        ctx.projection = projection
        return paddle.matmul(x, projection.dense_weight().astype(x.dtype))

    @staticmethod
    def backward(ctx: paddle.autograd.PyLayerContext, dy: Tensor) -> Tensor:
        return paddle.matmul(dy, ctx.projection.dense_weight().astype(dy.dtype), transpose_y=True)


class ProjectionLayer(paddle.nn.Layer):
    """A layer that stands in for `nn.Linear`, and tells the `linear` op what it computes."""

    def projection(self) -> Projection:
        raise NotImplementedError


def projection_of(layer: paddle.nn.Linear | ProjectionLayer) -> Projection:
    """The layer as it is now, for one pass: a LoRA layer that is training draws the seed of its dropout."""
    if isinstance(layer, ProjectionLayer):
        return layer.projection()
    lora = _paddlenlp_lora_term(layer) if isinstance(layer, LoRALinear) else None
    return Projection(layer.weight, lora=lora, bias=layer.bias)


def _paddlenlp_lora_term(layer: LoRALinear) -> LoraTerm | None:
    if layer.merged or layer.disable_lora:
        return None
    dropout = layer.lora_dropout  # a function, where the rate is 0
    rate = dropout.p if isinstance(dropout, paddle.nn.Dropout) and dropout.training else 0.0
    return LoraTerm.for_one_pass(layer.lora_A, layer.lora_B, layer.scaling, rate)


def parameter_flops(parameter: Tensor) -> int:
    """To train on one token: 2 FLOPs a weight forward, 2 backward, and 2 more if the weight is trained."""
    return element_count(parameter) * (4 if parameter.stop_gradient else 6)


def token_flops(projections: Sequence[Projection]) -> int:
    flops = 0
    for projection in projections:
        weight, *others = projection.parameters()
        flops += projection.in_features * projection.out_features * (4 if weight.stop_gradient else 6)
        flops += sum(parameter_flops(parameter) for parameter in others)
    return flops
