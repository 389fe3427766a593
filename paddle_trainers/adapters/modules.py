"""The adapters and fusions that a model holds, as the sublayer `adapters` of its backbone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np

from paddle_trainers.adapters.composition import Fuse, Setup, branches, last_name, names_in
from paddle_trainers.adapters.context import AdapterContext, FusionWatch
from paddle_trainers.adapters.layers import SiteLayer
from paddle_trainers.adapters.lora_layers import LoraLayer
from paddle_trainers.adapters.sites import Site, SiteHooks, backbone_of, lora_weight_name, sites_of
from paddle_trainers.config.adapter_types import AdapterConfig, LoraConfig
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.dispatch import Kernels

Tensor: TypeAlias = paddle.Tensor
_REFERENCE_OPS = Kernels()


class AdapterModule(nn.LayerDict):
    """An adapter or a fusion: its layers by site. A fusion's `fuse` names its members."""

    def __init__(self, config: AdapterConfig, layers: Mapping[str, SiteLayer], fuse: Fuse | None = None) -> None:
        super().__init__(layers)
        self.config = config
        self.fuse = fuse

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


class _Swap(NamedTuple):
    """The two layers that take turns at being `parent`'s sublayer `name`."""

    parent: nn.Layer
    name: str
    plain: nn.Layer
    lora: LoraLayer


class LoraModule(AdapterModule):
    """Has no layer at a site. While it runs, its LoRA layers stand in the model in place of the plain ones."""

    def __init__(self, config: LoraConfig, backbone: nn.Layer, layers: Mapping[str, LoraLayer]) -> None:
        super().__init__(config, {})
        sublayers = dict(backbone.named_sublayers(include_self=True))
        self._swaps = []
        for path, layer in layers.items():
            parent, _, name = path.rpartition(".")
            self._swaps.append(_Swap(sublayers[parent], name, layer.base, layer))
            for weight_name, weight in layer.lora_weights().items():
                self.add_parameter(lora_weight_name(f"{path}.{weight_name}"), weight)

    def set_running(self, running: bool) -> None:
        for swap in self._swaps:
            layer = swap.lora if running else swap.plain
            layer.training = swap.parent.training
            setattr(swap.parent, swap.name, layer)


class Adapters(nn.LayerDict):
    """AdapterModules by name. `active` is the setup, and `running` the one of its branches that a pass now takes."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__()
        self.active: Setup | None = None
        self.running: Setup | None = None
        self.watch: FusionWatch | None = None
        self.token_mask: np.ndarray | None = None  # which tokens of the stock path's batch are not padding
        self.training = model.training
        self.hooks = [SiteHooks(site, self._adapt_stock_output) for site in sites_of(model)]

    def require(self, name: str) -> AdapterModule:
        """`self[name]`, for a name that a user gave."""
        if name not in self:
            known = list(self.keys())
            raise UserError(
                f"The model has no adapter or fusion {name!r}.{nearest(str(name), known)} It has: "
                f"{', '.join(known) or 'none'}. Call add_adapter, add_fusion or load_adapter first."
            )
        return self[name]

    def switch_to(self, branch: Setup | None) -> None:
        for name in names_in(self.running):
            self[name].set_running(False)
        self.running = branch
        for name in names_in(branch):
            self[name].set_running(True)

    @property
    def branches(self) -> list[Setup]:
        return [] if self.active is None else branches(self.active)

    @contextmanager
    def branch(self, number: int, model: nn.Layer) -> Iterator[None]:
        """Meanwhile the model runs this member of the Parallel alone, with its head."""
        previous_branch = self.running
        previous_head = model.active_head
        branch = self.branches[number]
        self.switch_to(branch)
        model.active_head = last_name(branch)
        try:
            yield
        finally:
            self.switch_to(previous_branch)
            model.active_head = previous_head

    def context(
        self, ops: Kernels, *, lengths: np.ndarray | None = None, token_mask: np.ndarray | None = None
    ) -> AdapterContext | None:
        if self.running is None:
            return None
        modules = {name: self[name] for name in names_in(self.running)}
        return AdapterContext(
            self.running, modules, ops, training=self.training, watch=self.watch, lengths=lengths, token_mask=token_mask
        )

    def _adapt_stock_output(self, site: Site, x: Tensor, f: Tensor) -> Tensor:
        context = self.context(_REFERENCE_OPS, token_mask=self.token_mask)
        if context is None:
            return f
        norm = site.ends.closing_norm
        if norm is None:
            return context(site.name, x, f)
        # `forward`, so that the hook on this norm does not take these tokens for the next sublayer's input.
        return context(site.name, x, f, lambda x, f: norm.forward(x + f))


def adapters_of(model: nn.Layer) -> Adapters | None:
    """`model` may also be a backbone."""
    return getattr(backbone_of(model), "adapters", None)


def adapter_context(model: nn.Layer, ops: Kernels, lengths: np.ndarray | None = None) -> AdapterContext | None:
    """For a pass of the fast path over rows of these lengths; None if no adapter is active."""
    adapters = adapters_of(model)
    return None if adapters is None else adapters.context(ops, lengths=lengths)
