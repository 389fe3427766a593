"""A layer that takes the place of another in a model, and adds to what that one computes."""

from dataclasses import replace

import numpy as np

from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.projection import Projection, projection_of
from paddle_trainers.models.block import head_projection
from paddle_trainers.models.tensors import assign


class StandIn(nn.Layer):
    """Holds the tensors of `base` under their own names, so that no weight's path changes. `base` is no sublayer."""

    base: nn.Layer
    training: bool

    def __init__(self, base: nn.Layer) -> None:
        super().__init__()
        base = base.base if isinstance(base, StandIn) else base
        object.__setattr__(self, "base", base)
        self.training = base.training
        for name, parameter in base.named_parameters(include_sublayers=False):
            self.add_parameter(name, parameter)
        stored = base.state_dict(include_sublayers=False)
        for name, buffer in base.named_buffers(include_sublayers=False):
            self.register_buffer(name, buffer, persistable=name in stored)


def new_parameter(values: np.ndarray, dtype: paddle.dtype, learning_rate: float = 1.0) -> paddle.Tensor:
    """`learning_rate` is a multiple of the optimizer's."""
    attributes = paddle.ParamAttr(initializer=nn.initializer.Constant(0), learning_rate=learning_rate)
    parameter = paddle.create_parameter(list(values.shape), dtype, attr=attributes)
    assign(parameter, values)
    return parameter


def replace_layer(model: nn.Layer, path: str, layer: nn.Layer) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        model = getattr(model, parent)
    layer.training = model.training
    setattr(model, name, layer)


def replace_parameter(model: nn.Layer, old: paddle.Tensor, values: np.ndarray, dtype: paddle.dtype) -> None:
    """Gives every layer that holds `old` one new parameter, which may have another shape or type."""
    new = new_parameter(values, dtype)
    new.stop_gradient = old.stop_gradient
    for layer in model.sublayers():
        for name, parameter in list(layer.named_parameters(include_sublayers=False)):
            if parameter is old:
                setattr(layer, name, new)


def projection_in(layer: nn.Layer) -> Projection:
    """A linear layer's or a language model's head's, as a copy that may be changed."""
    return replace(projection_of(layer) if isinstance(layer, nn.Linear) else head_projection(layer))


def finished(base: nn.Layer, products: paddle.Tensor) -> paddle.Tensor:
    """What the layer makes of its projection's output: a head may scale and cap it."""
    return base.finish(products) if hasattr(base, "finish") else products
