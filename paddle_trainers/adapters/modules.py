"""The adapters and fusions that a model holds, as the sublayer `adapters` of its backbone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.adapters.composition import Fuse, Setup, branches, last_name, names_in
from paddle_trainers.adapters.context import AdapterContext, FusionWatch
from paddle_trainers.adapters.lora import LoraLinear
from paddle_trainers.adapters.sites import Site, SiteHooks, backbone_of, sites_of
from paddle_trainers.config.adapter_types import Config
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import Kernels

Tensor: TypeAlias = paddle.Tensor
_PLAIN = Kernels()


class AdapterModule(paddle.nn.LayerDict):
    """An adapter or a fusion: its layers by site."""

    def __init__(self, config: Config, layers: Mapping[str, Any], fuse: Fuse | None = None) -> None:
        super().__init__(layers)
        self.config, self.fuse = config, fuse

    def weights(self) -> dict[str, Tensor]:
        return dict(self.state_dict())

    def set_trained(self, trained: bool) -> None:
        for parameter in self.parameters():
            parameter.stop_gradient = not trained

    @property
    def is_trained(self) -> bool:
        return any(not parameter.stop_gradient for parameter in self.parameters())

    def set_running(self, running: bool) -> None:
        """Nothing to do for layers that run at sites."""


class LoraModule(AdapterModule):
    """Has no layer at a site. While it runs, its LoraLinear layers stand in the model in place of the plain ones."""

    def __init__(self, config: Config, model: Any, layers: Mapping[str, LoraLinear]) -> None:
        super().__init__(config, {})
        tree, self.swaps = dict(model.named_sublayers(include_self=True)), []
        for path, layer in layers.items():
            parent, _, name = path.rpartition(".")
            self.swaps.append((tree[parent], name, layer.plain(), layer))
            for matrix in ("lora_A", "lora_B"):
                self.add_parameter(f"{path.replace('.', '/')}/{matrix}", getattr(layer, matrix))

    def set_running(self, running: bool) -> None:
        for parent, name, plain, lora in self.swaps:
            lora.training = plain.training = parent.training
            setattr(parent, name, lora if running else plain)


class Adapters(paddle.nn.LayerDict):
    """Parts by name. `active` is the setup, and `running` the one of its branches that a pass now takes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.active: Setup | None = None
        self.running: Setup | None = None
        self.watch: FusionWatch | None = None
        self.real: np.ndarray | None = None  # which tokens of the stock path's batch are not padding
        self.training = model.training
        self.hooks = [SiteHooks(site, self._adapt) for site in sites_of(model)]

    def part(self, name: str) -> AdapterModule:
        if name not in self:
            known = list(self.keys())
            raise UserError(
                f"The model has no adapter or fusion {name!r}.{nearest(str(name), known)} It has: "
                f"{', '.join(known) or 'none'}. Call add_adapter, add_fusion or load_adapter first."
            )
        return self[name]

    def run(self, branch: Setup | None) -> None:
        for name in names_in(self.running):
            self[name].set_running(False)
        self.running = branch
        for name in names_in(branch):
            self[name].set_running(True)

    @property
    def branches(self) -> list[Setup]:
        return [] if self.active is None else branches(self.active)

    @contextmanager
    def branch(self, number: int, model: Any) -> Iterator[None]:
        """Meanwhile the model runs this member of the Parallel alone, with its head."""
        before, chosen = (self.running, model.active_head), self.branches[number]
        self.run(chosen)
        model.active_head = last_name(chosen)
        try:
            yield
        finally:
            self.run(before[0])
            model.active_head = before[1]

    def view(self, ops: Kernels, real: np.ndarray | None = None) -> AdapterContext | None:
        if self.running is None:
            return None
        parts = {name: self[name] for name in names_in(self.running)}
        return AdapterContext(self.running, parts, ops, self.training, self.watch, real)

    def _adapt(self, site: Site, x: Tensor, f: Tensor) -> Tensor:
        # `forward`, so that the hook on this norm does not take these tokens for the next sublayer's input.
        view, norm = self.view(_PLAIN, self.real), site.norm and (lambda x, f: site.norm.forward(x + f))
        return f if view is None else view(site.name, x, f, norm)


def adapters_of(model: Any) -> Adapters | None:
    """`model` may also be a backbone."""
    return getattr(backbone_of(model), "adapters", None)


def adapter_context(model: Any, ops: Kernels, lengths: np.ndarray | None = None) -> AdapterContext | None:
    """For a fast path's pass over rows of these lengths; None if no adapter is active."""
    return None if (held := adapters_of(model)) is None else held.view(ops, lengths)
