"""LoRA: a frozen linear layer x W gains the trained term scale x dropout(x) A B, with A and B of low rank."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from paddle_trainers.adapters.sites import backbone_of
from paddle_trainers.adapters.stand_in import StandIn, new_parameter
from paddle_trainers.config.adapter_types import LoraConfig
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.projection import LoraTerm, Projection, ProjectionLayer, projection_of
from paddle_trainers.models.patches import patch_layer_norms
from paddle_trainers.models.tensors import to_array

T = TypeVar("T")


class LoraLinear(StandIn, ProjectionLayer):
    """Stands in for an `nn.Linear` or a `ProjectionLayer`, and reads its weight only through its projection."""

    def __init__(self, linear: nn.Layer, config: LoraConfig, random: np.random.RandomState) -> None:
        super().__init__(linear)
        self.config = config
        base = self._base_projection()
        a = random.uniform(-1, 1, (base.in_features, config.rank)).astype(np.float32) / math.sqrt(base.in_features)
        self.lora_A = new_parameter(a, base.dtype)
        self.lora_B = new_parameter(np.zeros((config.rank, base.out_features)), base.dtype, config.plus_scale)

    def _base_projection(self) -> Projection:
        return replace(projection_of(self.base))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        dropped = nn.functional.dropout(x, self.config.dropout, training=self.training)
        return self.base(x) + (dropped @ self.lora_A * self.config.scale) @ self.lora_B

    def projection(self) -> Projection:
        config = self.config
        projection = self._base_projection()
        if self.training and config.dropout:
            seed = int(np.random.randint(2**31))
            projection.lora = LoraTerm(self.lora_A, self.lora_B, config.scale, config.dropout, seed)
        else:
            projection.lora = LoraTerm(self.lora_A, self.lora_B, config.scale)
        return projection

    def without_lora(self) -> nn.Layer:
        return self.base

    def merged_weight(self) -> np.ndarray:
        """W + scale A B, in float32."""
        weight = to_array(self._base_projection().dense_weight()).astype(np.float32)
        a = to_array(self.lora_A).astype(np.float32)
        b = to_array(self.lora_B).astype(np.float32)
        return weight + np.float32(self.config.scale) * (a @ b)


def lora_layers(model: nn.Layer) -> dict[str, LoraLinear]:
    return {path: layer for path, layer in model.named_sublayers() if isinstance(layer, LoraLinear)}


def lora_config_of(model: nn.Layer) -> LoraConfig | None:
    """Of the LoRA that runs in the model, if any. Its `alpha` is a number, and its targets are its layers' paths."""
    layers = lora_layers(model)
    if not layers:
        return None
    config = next(iter(layers.values())).config
    return replace(config, alpha=config.effective_alpha, target_modules=tuple(layers))


def _matches(path: str, target: str) -> bool:
    try:
        return f".{path}".endswith(f".{target}") or re.fullmatch(target, path) is not None
    except re.error as error:
        raise UserError(f"The LoRA target {target!r} is neither a layer's name nor a pattern ({error}).") from error


def _targeted(paths: Sequence[str], targets: Sequence[str]) -> list[str]:
    if not targets:
        return [path for path in paths if "lm_head" not in path]
    for target in targets:
        if not any(_matches(path, target) for path in paths):
            names = sorted({path.rpartition(".")[2] for path in paths})
            hint = nearest(target, names)
            raise UserError(
                f"No linear layer matches the LoRA target {target!r}.{hint} The model has: {', '.join(names)}."
            )
    return [path for path in paths if any(_matches(path, target) for target in targets)]


def _is_linear(layer: nn.Layer) -> bool:
    return type(layer) is nn.Linear or isinstance(layer, ProjectionLayer)


def new_lora_layers(model: nn.Layer, config: LoraConfig, random: np.random.RandomState) -> dict[str, LoraLinear]:
    """A LoRA layer for each target, by path. The model is not changed."""
    linears = {path: layer for path, layer in model.named_sublayers() if _is_linear(layer)}
    return {path: LoraLinear(linears[path], config, random) for path in _targeted(list(linears), config.target_modules)}


def freeze_all_but_heads(model: nn.Layer) -> None:
    """A task's own heads are new, and stay trained."""
    for path, parameter in model.named_parameters():
        parameter.stop_gradient = not path.startswith("heads.")


def attach_lora(model: nn.Layer, config: LoraConfig, seed: int = 0) -> None:
    """Freezes the model, and puts LoRA layers in the place of the targets."""
    if lora_layers(model):
        raise UserError("The model already has LoRA weights. Train those, or export it merged and start from that.")
    if hasattr(backbone_of(model), "adapters"):
        raise UserError("The model has named adapters. Use adapter=lora, or add_adapter(model, name, 'lora').")
    new_layers = new_lora_layers(model, config, np.random.RandomState(seed))
    freeze_all_but_heads(model)
    patch_layer_norms(model)
    sublayers = dict(model.named_sublayers(include_self=True))
    for path, layer in new_layers.items():
        parent, _, name = path.rpartition(".")
        setattr(sublayers[parent], name, layer)


def _builtin(value: T) -> T:
    """A sweep's values are often NumPy scalars, which no config file can hold."""
    return value.item() if isinstance(value, np.generic) else value


def add_lora(
    model: nn.Layer,
    rank: int = 8,
    alpha: float | None = None,
    *,
    dropout: float = 0.0,
    target_modules: Sequence[str] | None = None,
    rslora: bool = False,
    plus_scale: float = 1.0,
    seed: int = 0,
) -> nn.Layer:
    """Freezes the model and adds LoRA to it in place; returns it.

    `alpha` is twice the rank by default, or 4 with `rslora`. `target_modules` are layer names (`q_proj`) or regular
    expressions for whole paths; the default is every linear layer but the head.
    """
    config = LoraConfig(
        rank=_builtin(rank),
        alpha=_builtin(alpha),
        dropout=_builtin(dropout),
        rslora=bool(rslora),
        plus_scale=_builtin(plus_scale),
        target_modules=tuple(map(_builtin, target_modules or ())),
    )
    attach_lora(model, config, seed)
    return model
