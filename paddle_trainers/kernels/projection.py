"""The weights that the `linear` op takes. Only this module and that op know how a linear layer's weight is stored.

There is one format: a dense tensor. Another is a subclass of `Projection` that overrides what reads the weight, and a
`ProjectionLayer` that holds it in the model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.native import Matrix, matrix, multiply

Tensor: TypeAlias = paddle.Tensor


class LoraTerm(NamedTuple):
    """The term `scale` x dropout(x) a b that LoRA adds. `seed` decides the dropout mask."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float = 0.0
    seed: int = 0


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
        return self.weight.dtype

    def dense_weight(self) -> Tensor:
        """W as [in, out]."""
        return self.weight.T if self.transposed else self.weight

    def matmul(self, x: Tensor) -> Tensor:
        """x W in plain Paddle."""
        return paddle.matmul(x, self.weight, transpose_y=self.transposed)

    def cpu_forward(self, x: Matrix, y: Matrix) -> None:
        """y = x W, by the CPU kernel."""
        multiply(x, matrix(self.weight, self.transposed), y)

    def cpu_backward(self, dy: Matrix, dx: Matrix, *, add: bool) -> None:
        """dx = dy W', or dx += that, by the CPU kernel."""
        multiply(dy, matrix(self.weight, not self.transposed), dx, add=add)

    def parameters(self) -> list[Tensor]:
        parameters = [self.weight]
        if self.lora is not None:
            parameters += [self.lora.a, self.lora.b]
        if self.bias is not None:
            parameters.append(self.bias)
        return parameters


class ProjectionLayer(paddle.nn.Layer):
    """A layer that stands in for `nn.Linear`, and tells the `linear` op what it computes."""

    def projection(self) -> Projection:
        raise NotImplementedError


def projection_of(layer: paddle.nn.Linear | ProjectionLayer) -> Projection:
    """The layer as it is now, for one pass: a LoRA layer that is training draws the seed of its dropout."""
    if isinstance(layer, ProjectionLayer):
        return layer.projection()
    return Projection(layer.weight, bias=layer.bias)


def parameter_flops(parameter: Tensor) -> int:
    """To train on one token: 2 FLOPs a weight forward, 2 backward, and 2 more if the weight is trained."""
    return int(parameter.size) * (4 if parameter.stop_gradient else 6)


def token_flops(projections: Sequence[Projection]) -> int:
    return sum(parameter_flops(parameter) for projection in projections for parameter in projection.parameters())
