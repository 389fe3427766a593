"""Where adapters go in each kind of model, and the hooks by which a model's own `forward` runs them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.config import CONVERTIBLE, SEQ2SEQ
from paddle_trainers.models.families import ENCODERS

Tensor: TypeAlias = paddle.Tensor
ATTENTION, FEED_FORWARD = "attention", "feed_forward"


def site_name(layer: int, part: str) -> str:
    """A decoder's layers are numbered on from its encoder's."""
    return f"{layer}_{part}"


class Site(NamedTuple):
    """The end of a sublayer. Its input x is that of `start`, and its output f is that of `end`."""

    layer: int
    part: str
    start: Any
    end: Any
    norm: Any = None  # of x + f, in a model whose norms follow the sublayers

    @property
    def name(self) -> str:
        return site_name(self.layer, self.part)


def backbone_of(model: Any) -> Any:
    return getattr(model, getattr(model, "base_model_prefix", ""), model)


def _ends(kind: str, backbone: Any) -> Iterator[list[tuple[Any, ...]]]:
    """For each layer, the `start`, `end` and `norm` of its attention and of its feed-forward."""
    if kind in CONVERTIBLE:
        for x in backbone.layers:
            yield [(x.input_layernorm, x.self_attn), (x.post_attention_layernorm, x.mlp)]
    elif kind == "t5":
        for block in (*backbone.encoder.block, *backbone.decoder.block):
            yield [(x.layer_norm, x.dropout) for x in (block.layer[0], block.layer[-1])]
    else:
        stacks = [backbone.encoder.encoder, backbone.decoder.decoder] if kind == "bart" else [backbone.encoder]
        for x in (layer for stack in stacks for layer in stack.layers):
            # LoRA replaces linear layers, so no hook is on one: x is the output of the norm before the feed-forward.
            last = (x.norm2, x.dropout3, x.norm3) if hasattr(x, "norm3") else (x.norm1, x.dropout2, x.norm2)
            yield [(x.self_attn, x.dropout1, x.norm1), last]


def sites_of(model: Any) -> list[Site]:
    kind, known = getattr(getattr(model, "config", None), "model_type", None), (*ENCODERS, *CONVERTIBLE, *SEQ2SEQ)
    if kind not in known:
        raise UserError(f"A {type(model).__name__} takes no adapters. Load a model of type {', '.join(known)}.")
    return [
        Site(number, part, *ends)
        for number, pair in enumerate(_ends(kind, backbone_of(model)))
        for part, ends in zip((ATTENTION, FEED_FORWARD), pair, strict=True)
    ]


class SiteHooks:
    """Replaces a sublayer's output f by `adapt(site, x, f)`, on tokens laid end to end."""

    def __init__(self, site: Site, adapt: Callable[[Site, Tensor, Tensor], Tensor]) -> None:
        self.site, self.adapt = site, adapt
        self.x: Tensor = None
        follows_norm = site.norm is not None and site.part == FEED_FORWARD
        register = site.start.register_forward_post_hook if follows_norm else site.start.register_forward_pre_hook
        self.handles = [register(self.note_input), site.end.register_forward_post_hook(self.replace_output)]

    def note_input(self, layer: Any, inputs: tuple[Tensor, ...], *output: Tensor) -> None:
        self.x = (output or inputs)[0]

    def replace_output(self, layer: Any, inputs: Any, output: Any) -> Any:
        (f, *rest), x, self.x = output if isinstance(output, tuple) else (output,), self.x, None
        assert x is not None, "a sublayer ran apart from its layer"
        f = self.adapt(self.site, x.flatten(0, -2), f.flatten(0, -2)).reshape(f.shape)
        return (f, *rest) if isinstance(output, tuple) else f

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()


def has_foreign_hook(layer: Any) -> bool:
    """The fast paths run adapters themselves, and no other hook."""
    hooks = (*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values())
    return any(not isinstance(getattr(hook, "__self__", None), SiteHooks) for hook in hooks)


def own_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """The model's sublayers by path, less its adapters."""
    return ((path, layer) for path, layer in model.named_sublayers() if "adapters" not in path.split("."))
