"""A layer that takes the place of another in a model, and adds to what that one computes."""

import numpy as np

from paddle_trainers.framework import nn, paddle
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
