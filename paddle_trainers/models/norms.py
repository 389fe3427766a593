"""On a CPU, Paddle's LayerNorm leaves a frozen weight out of its input's gradient. This one does not."""

from functools import partial
from typing import Any

from paddle_trainers.framework import paddle

nn = paddle.nn


def _forward(norm: Any, x: paddle.Tensor) -> paddle.Tensor:
    if norm.weight is None or x.stop_gradient or not (norm.weight.stop_gradient and x.place.is_cpu_place()):
        return nn.LayerNorm.forward(norm, x)
    scaled = nn.functional.layer_norm(x, norm._normalized_shape, epsilon=norm._epsilon) * norm.weight
    return scaled if norm.bias is None else scaled + norm.bias


def patch_layer_norms(model: Any) -> None:
    for layer in model.sublayers():
        if type(layer) is nn.LayerNorm and len(layer._normalized_shape) == 1:
            layer.forward = partial(_forward, layer)
