"""Add, activate, train, freeze and delete adapters by name. Each call changes the model in place, and returns it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from paddle_trainers.adapters import lora
from paddle_trainers.adapters.composition import Average, Fuse, Setup, as_setup, branches, last_name, names_in, walk
from paddle_trainers.adapters.context import FusionWatch
from paddle_trainers.adapters.layers import Bottleneck, Fusion
from paddle_trainers.adapters.modules import AdapterModule, Adapters, LoraModule, adapters_of
from paddle_trainers.adapters.sites import ATTENTION, backbone_of, sites_of
from paddle_trainers.config.adapter_types import (
    ADAPTER_PRESETS,
    FUSION_PRESETS,
    BottleneckConfig,
    Config,
    FusionConfig,
    LoraConfig,
    check_name,
    configured,
)
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import ENCODERS
from paddle_trainers.models.norms import patch_layer_norms


def width_of(model: Any) -> int:
    return getattr(model.config, "d_model", None) or model.config.hidden_size


def ensure_adapters(model: Any) -> Adapters:
    """The model's adapters. At first there are none but that of `add_lora`, if any, which gets the name `lora`."""
    if (held := adapters_of(model)) is not None:
        return held
    held, backbone = Adapters(model), backbone_of(model)
    if layers := lora.lora_layers(model):
        if layers.keys() != {f"{model.base_model_prefix}.{path}" for path in lora.lora_layers(backbone)}:
            raise UserError("The model has LoRA weights outside its backbone. Export it merged, and start from that.")
        layers = lora.lora_layers(backbone)
        config = LoraConfig(**vars(next(iter(layers.values())).spec), target_modules=tuple(layers))
        held["lora"], held.active, held.running = LoraModule(config, backbone, layers), "lora", "lora"
    backbone.adapters = held
    patch_layer_norms(model)
    return held


def drop_if_empty(model: Any) -> None:
    """A model without adapters is a plain one again."""
    if (held := adapters_of(model)) is not None and not len(held):
        for hooks in held.hooks:
            hooks.remove()
        del backbone_of(model).adapters


@contextmanager
def _changing(model: Any) -> Iterator[Adapters]:
    try:
        yield ensure_adapters(model)
    finally:
        drop_if_empty(model)


def _bottlenecks(model: Any, config: BottleneckConfig, dtype: Any, random: np.random.RandomState) -> dict[str, Any]:
    sites, width = sites_of(model), width_of(model)
    by_layer = config.reduction_factor if isinstance(config.reduction_factor, dict) else {}
    if (last := max([0, *config.leave_out, *(int(key) for key in by_layer if key != "default")])) > sites[-1].layer:
        raise UserError(f"The adapter's options name layer {last}, and the model's last is {sites[-1].layer}.")
    if config.use_gating and model.config.model_type not in ENCODERS:
        raise UserError("use_gating averages over a row, which would show a decoder its later tokens. Remove it.")
    wanted = (x for x in sites if (config.mh_adapter if x.part == ATTENTION else config.output_adapter))
    if not (chosen := [site for site in wanted if site.layer not in config.leave_out]):
        raise UserError("The adapter's options leave it no place in the model. Check leave_out and output_adapter.")
    return {x.name: Bottleneck(config, width, config.inner_width(x.layer, width), dtype, random) for x in chosen}


def _check_mixable(held: Adapters, block: Fuse | Average) -> None:
    for name in (name for member in block.members for name in names_in(member)):
        if not isinstance(held.part(name).config, BottleneckConfig):
            raise UserError(f"{type(block).__name__} mixes the outputs of bottleneck adapters, and {name!r} is none.")


def _fusions(model: Any, fuse: Fuse, config: FusionConfig, dtype: Any, random: np.random.RandomState) -> dict[str, Any]:
    _check_mixable(held := ensure_adapters(model), fuse)
    members = [held[name] for member in fuse.members for name in names_in(member)]
    rates = (getattr(model.config, name, None) for name in ("attention_probs_dropout_prob", "attention_dropout"))
    rate = next(filter(None, (*rates, getattr(model.config, "dropout_rate", None))), 0.0)
    sites = [site.name for site in sites_of(model) if any(site.name in member for member in members)]
    return {site: Fusion(config, width_of(model), rate, dtype, random) for site in sites}


def add_module(model: Any, name: str, config: Config, fuse: Fuse | None = None, seed: int = 0) -> AdapterModule:
    """Its first weights depend on the seed and the name, so that no two parts start alike."""
    with _changing(model) as held:
        if check_name(name, "an adapter or a fusion").casefold() in map(str.casefold, held):
            raise UserError(f"The model already has {name!r}. Choose another name, or call delete_adapter first.")
        backbone, random = backbone_of(model), np.random.RandomState([seed, *name.encode()])
        dtype = backbone.parameters()[0].dtype
        if isinstance(config, LoraConfig):
            spec = lora.spec_for(config.rank, config.alpha, config.dropout, config.rslora, config.plus_scale)
            part: AdapterModule = LoraModule(
                config, backbone, lora.new_layers(backbone, spec, config.target_modules, random)
            )
        elif isinstance(config, FusionConfig):
            assert fuse is not None
            part = AdapterModule(config, _fusions(model, fuse, config, dtype, random), fuse)
        else:
            part = AdapterModule(config, _bottlenecks(model, config, dtype, random))
        held[name] = part
    return part


def add_adapter(model: Any, name: str, config: str = "seq_bn", *, seed: int = 0, **options: Any) -> Any:
    """`config` is seq_bn, double_seq_bn, par_bn, scaled_par_bn or lora. The adapter is not yet active."""
    add_module(model, name, configured(config, ADAPTER_PRESETS, options), seed=seed)
    return model


def add_fusion(model: Any, members: Any, config: str = "dynamic", *, seed: int = 0, **options: Any) -> Any:
    """`members` is a Fuse, or a list of the model's adapters. `config` is dynamic or static."""
    fuse = members if isinstance(members, Fuse) else Fuse(*([members] if isinstance(members, str) else members))
    add_module(model, fuse.name, configured(config, FUSION_PRESETS, options), fuse, seed)
    return model


def _checked(held: Adapters, setup: Any) -> Setup:
    """With each fusion's name replaced by its Fuse."""
    setup = as_setup(setup)
    if isinstance(setup, str):
        return held.part(setup).fuse or setup
    if isinstance(setup, Fuse) and (known := held.part(setup.name).fuse) != setup:
        raise UserError(
            f"The model's {setup.name!r} is {known or 'an adapter'}, not {setup!r}. Call add_fusion for it."
        )
    if isinstance(setup, Average):
        _check_mixable(held, setup)
    return type(setup)(*(_checked(held, member) for member in setup.members), **setup.options())


def set_active_adapters(model: Any, setup: Any) -> Any:
    """Chooses what runs: a name, a list to stack, a block, or None. The head named like its end becomes active."""
    with _changing(model) as held:
        setup = None if setup is None else _checked(held, setup)
        ways, heads = [] if setup is None else branches(setup), getattr(model, "heads", {})
        for way in ways:
            if len(loras := [x for x in walk(way) if isinstance(x, str) and isinstance(held[x], LoraModule)]) > 1:
                raise UserError(f"One LoRA runs at a time, and {way!r} has {len(loras)}. Remove one, or use Parallel.")
        ends = list(map(last_name, ways))
        if ways[1:] and len(set(ends) & set(heads)) < len(ends):
            raise UserError(
                f"Parallel sends each member to its own head, named like it: {', '.join(ends)}. The model's heads "
                f"are: {', '.join(heads) or 'none'}. Call add_head(model, kind, name=...) for each member."
            )
        held.active = setup
        held.run(ways[0] if ways else None)
        if ends and ends[0] in heads:
            model.use_head(ends[0])
    return model


def train_adapter(model: Any, setup: Any, *, with_members: bool = False) -> Any:
    """Activates the setup, and freezes all but it and the heads. A fusion's members train only `with_members`."""
    held = ensure_adapters(set_active_adapters(model, as_setup(setup)))
    for path, parameter in model.named_parameters():
        parameter.stop_gradient = not path.startswith("heads.")
    fuses = [] if with_members else [x for x in walk(held.active) if isinstance(x, Fuse)]
    for name in set(names_in(held.active)) - {name for fuse in fuses for name in names_in(fuse)[1:]}:
        held[name].set_trained(True)
    return model


def freeze_adapter(model: Any, name: str) -> Any:
    """It still runs while it is active."""
    with _changing(model) as held:
        held.part(name).set_trained(False)
    return model


def delete_adapter(model: Any, name: str) -> Any:
    """Deletes an adapter or a fusion. If it was active, nothing is afterwards. Its head stays."""
    with _changing(model) as held:
        held.part(name)
        for user in (key for key, part in held.items() if name in names_in(part.fuse)[1:]):
            raise UserError(f"The fusion {user!r} uses {name!r}. Delete that first.")
        if name in names_in(held.active):
            set_active_adapters(model, None)
        del held[name]
    return model


def keep_only_lora(model: Any) -> None:
    """For export: leaves the model as `add_lora` would have. No other adapter can be merged into its weights."""
    if (held := adapters_of(model)) is None:
        return
    if not isinstance(held.active, str) or not isinstance(held[held.active], LoraModule):
        raise UserError(
            f"The run's adapters ({held.active!r}) add layers that transformers lacks, so they cannot be exported. "
            "Load the run with load_model, or train with adapter=lora, which merges."
        )
    held.clear()
    drop_if_empty(model)


@contextmanager
def watch_fusion(model: Any) -> Iterator[FusionWatch]:
    """Notes the attention weights of the passes that run meanwhile."""
    with _changing(model) as held:
        before, held.watch = held.watch, FusionWatch()
        try:
            yield held.watch
        finally:
            held.watch = before
