"""The places where adapters run, and the hooks by which a model's own `forward` runs them. Imports no Paddle.

A site is the end of a layer's attention or feed-forward. The model's family says which of its layers make those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.family import SublayerEnds

if TYPE_CHECKING:
    from paddle import Tensor
    from paddle.nn import Layer

ATTENTION = "attention"
FEED_FORWARD = "feed_forward"


def site_name(layer: int, sublayer: str) -> str:
    """A decoder's layers are numbered on from its encoder's."""
    return f"{layer}_{sublayer}"


def lora_weight_name(path: str) -> str:
    """A named LoRA has no site, and calls each matrix by its path in the backbone. A parameter's name has no dot."""
    return path.replace(".", "/")


class Site(NamedTuple):
    layer: int
    sublayer: str  # ATTENTION or FEED_FORWARD
    ends: SublayerEnds

    @property
    def name(self) -> str:
        return site_name(self.layer, self.sublayer)


def backbone_of(model: Layer) -> Layer:
    """The model without its heads. A backbone is its own."""
    prefix = getattr(model, "base_model_prefix", "")
    return getattr(model, prefix, model)


def sites_of(model: Layer) -> list[Site]:
    sites = []
    layers = family_of_model(model).sublayer_ends(backbone_of(model))
    for number, (attention, feed_forward) in enumerate(layers):
        sites.append(Site(number, ATTENTION, attention))
        sites.append(Site(number, FEED_FORWARD, feed_forward))
    return sites


class SiteHooks:
    """Replaces the output f of a sublayer with the input x by `adapt(site, x, f)`, on tokens laid end to end."""

    def __init__(self, site: Site, adapt: Callable[[Site, Tensor, Tensor], Tensor]) -> None:
        self.site = site
        self.adapt = adapt
        self.x: Tensor | None = None
        first, last, closing_norm = site.ends
        if closing_norm is not None and site.sublayer == FEED_FORWARD:
            input_hook = first.register_forward_post_hook(self._take_x_from_output)
        else:
            input_hook = first.register_forward_pre_hook(self._take_x_from_input)
        self.handles = [input_hook, last.register_forward_post_hook(self._replace_output)]

    def _take_x_from_input(self, layer: Layer, inputs: tuple[Tensor, ...]) -> None:
        self.x = inputs[0]

    def _take_x_from_output(self, layer: Layer, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self.x = output

    def _replace_output(
        self, layer: Layer, inputs: tuple[Tensor, ...], output: Tensor | tuple[Tensor, ...]
    ) -> Tensor | tuple[Tensor, ...]:
        if isinstance(output, tuple):  # an attention also returns its weights or its cache
            return (self._adapted(output[0]), *output[1:])
        return self._adapted(output)

    def _adapted(self, f: Tensor) -> Tensor:
        x = self.x
        assert x is not None, "a sublayer ran apart from its layer"
        self.x = None
        return self.adapt(self.site, x.flatten(0, -2), f.flatten(0, -2)).reshape(f.shape)

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()


def has_foreign_hook(layer: Layer) -> bool:
    """The fast path runs adapters itself, and no other hook."""
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values()]
    return any(not isinstance(getattr(hook, "__self__", None), SiteHooks) for hook in hooks)


def own_layers(model: Layer) -> Iterator[tuple[str, Layer]]:
    """The model's sublayers by path, less its adapters."""
    return ((path, layer) for path, layer in model.named_sublayers() if "adapters" not in path.split("."))
