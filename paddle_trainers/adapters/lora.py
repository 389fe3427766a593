"""LoRA: a frozen linear layer x W gains the trained term scale x dropout(x) A B, with A and B of low rank."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_trainers.adapters.sites import backbone_of
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.projection import LoraTerm, Projection, ProjectionLayer
from paddle_trainers.models.norms import patch_layer_norms
from paddle_trainers.models.tensors import assign, to_array

nn = paddle.nn


@dataclass(frozen=True)
class LoraSpec:
    """The scale is alpha / rank, or alpha / sqrt(rank) with `rslora`. B learns at `plus_scale` times the rate."""

    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False
    plus_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.rank < 1 or not (self.alpha > 0 and self.plus_scale > 0 and 0 <= self.dropout < 1):
            raise UserError(f"LoRA needs a positive rank, alpha and plus_scale, and a dropout in [0, 1); got {self}.")

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


class LoraLinear(ProjectionLayer):
    """Takes over a linear layer's own weight and bias, under the same names. B starts at zero."""

    def __init__(self, linear: Any, spec: LoraSpec, random: np.random.RandomState) -> None:
        super().__init__()
        self.weight, self.bias, self.spec = linear.weight, linear.bias, spec
        (inputs, outputs), zeros = self.weight.shape, nn.initializer.Constant(0)
        faster = paddle.ParamAttr(learning_rate=spec.plus_scale)
        self.lora_A = self.create_parameter([inputs, spec.rank], dtype=self.weight.dtype, default_initializer=zeros)
        self.lora_B = self.create_parameter([spec.rank, outputs], faster, self.weight.dtype, default_initializer=zeros)
        assign(self.lora_A, random.uniform(-1, 1, (inputs, spec.rank)).astype(np.float32) / math.sqrt(inputs))
        self.training = linear.training

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        dropped = nn.functional.dropout(x, self.spec.dropout, training=self.training)
        return nn.functional.linear(x, self.weight, self.bias) + (dropped @ self.lora_A * self.spec.scale) @ self.lora_B

    def low_rank(self) -> LoraTerm:
        """The term as the kernels take it, with a fresh dropout mask while training."""
        if not (self.training and self.spec.dropout):
            return LoraTerm(self.lora_A, self.lora_B, self.spec.scale)
        return LoraTerm(self.lora_A, self.lora_B, self.spec.scale, self.spec.dropout, int(np.random.randint(2**31)))

    def projection(self) -> Projection:
        return Projection(self.weight, lora=self.low_rank(), bias=self.bias)

    def plain(self) -> Any:
        """A linear layer with the same weight and bias."""
        linear = nn.Linear(1, 1, paddle.ParamAttr(initializer=nn.initializer.Constant(0)))
        linear.weight, linear.bias = self.weight, self.bias
        return linear

    def merged_weight(self) -> np.ndarray:
        """W + scale A B, in float32."""
        weight, a, b = (to_array(p).astype(np.float32) for p in (self.weight, self.lora_A, self.lora_B))
        return weight + np.float32(self.spec.scale) * (a @ b)


def lora_layers(model: Any) -> dict[str, LoraLinear]:
    return {path: layer for path, layer in model.named_sublayers() if isinstance(layer, LoraLinear)}


def _matches(path: str, target: str) -> bool:
    try:
        return f".{path}".endswith(f".{target}") or re.fullmatch(target, path) is not None
    except re.error as error:
        raise UserError(f"The LoRA target {target!r} is neither a layer's name nor a pattern ({error}).") from error


def new_layers(
    model: Any, spec: LoraSpec, targets: Sequence[str] | None, random: np.random.RandomState
) -> dict[str, LoraLinear]:
    """A LoRA layer for each target, by path. The model is not changed."""
    linears = {path: layer for path, layer in model.named_sublayers() if type(layer) in (nn.Linear, LoraLinear)}
    for target in targets or ():
        if not any(_matches(path, target) for path in linears):
            names = sorted({path.rpartition(".")[2] for path in linears})
            hint = nearest(target, names)
            raise UserError(
                f"No linear layer matches the LoRA target {target!r}.{hint} The model has: {', '.join(names)}."
            )
    return {
        path: LoraLinear(linear, spec, random)
        for path, linear in linears.items()
        if (any(_matches(path, target) for target in targets) if targets else "lm_head" not in path)
    }


def attach(model: Any, spec: LoraSpec, targets: Sequence[str] | None, seed: int = 0) -> Any:
    if lora_layers(model):
        raise UserError("The model already has LoRA weights. Train those, or export it merged and start from that.")
    if hasattr(backbone_of(model), "adapters"):
        raise UserError("The model has named adapters. Use adapter=lora, or add_adapter(model, name, 'lora').")
    added = new_layers(model, spec, targets, np.random.RandomState(seed))
    for path, parameter in model.named_parameters():
        parameter.stop_gradient = not path.startswith("heads.")  # a task's own heads are new, and stay trained
    patch_layer_norms(model)
    layers = dict(model.named_sublayers(include_self=True))
    for path, layer in added.items():
        parent, _, name = path.rpartition(".")
        setattr(layers[parent], name, layer)
    return model


def spec_for(rank: int, alpha: float | None, dropout: float, rslora: bool, plus_scale: float) -> LoraSpec:
    return LoraSpec(rank, (4 if rslora else 2 * rank) if alpha is None else alpha, dropout, rslora, plus_scale)


def add_lora(
    model: Any,
    rank: int = 8,
    alpha: float | None = None,
    *,
    dropout: float = 0.0,
    target_modules: Sequence[str] | None = None,
    rslora: bool = False,
    plus_scale: float = 1.0,
    seed: int = 0,
) -> Any:
    """Freezes the model and adds LoRA to it in place; returns it.

    `alpha` is twice the rank by default, or 4 with `rslora`. `target_modules` are layer names (`q_proj`) or regular
    expressions for whole paths; the default is every linear layer but the head.
    """
    return attach(model, spec_for(rank, alpha, dropout, rslora, plus_scale), target_modules, seed)
