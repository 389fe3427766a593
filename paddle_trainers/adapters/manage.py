"""Add, activate, train, freeze and delete adapters by name. Each call changes the model in place, and returns it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from paddle_trainers.adapters.build import build_module, check_mixable
from paddle_trainers.adapters.composition import (
    Average,
    Fuse,
    Setup,
    SetupLike,
    as_setup,
    branches,
    last_name,
    member_names,
    names_in,
    walk,
)
from paddle_trainers.adapters.context import FusionWatch
from paddle_trainers.adapters.lora import freeze_all_but_heads, lora_config_of, lora_layers, whole_weights
from paddle_trainers.adapters.modules import AdapterModule, Adapters, LoraModule, adapters_of
from paddle_trainers.adapters.sites import backbone_of
from paddle_trainers.adapters.stand_in import StandIn
from paddle_trainers.adapters.vocabulary import tables_of
from paddle_trainers.adapters.wrappers import has_prefix
from paddle_trainers.config.adapter_types import ADAPTER_PRESETS, FUSION_PRESETS, AdapterConfig, check_name, configured
from paddle_trainers.errors import UserError
from paddle_trainers.framework import nn
from paddle_trainers.models.patches import patch_layer_norms


def add_adapter(model: nn.Layer, name: str, config: str = "seq_bn", *, seed: int = 0, **options: object) -> nn.Layer:
    """Adds an adapter. `config` is seq_bn, double_seq_bn, par_bn, scaled_par_bn or lora. It is not yet active."""
    add_module(model, name, configured(config, ADAPTER_PRESETS, options), seed=seed)
    return model


def add_fusion(
    model: nn.Layer, members: Fuse | Sequence[SetupLike], config: str = "dynamic", *, seed: int = 0, **options: object
) -> nn.Layer:
    """Adds a fusion. `members` is a Fuse, or a list of the model's adapters. `config` is dynamic or static."""
    if isinstance(members, Fuse):
        fuse = members
    elif isinstance(members, str):
        fuse = Fuse(members)
    else:
        fuse = Fuse(*members)
    add_module(model, fuse.name, configured(config, FUSION_PRESETS, options), fuse, seed)
    return model


def set_active_adapters(model: nn.Layer, setup: "SetupLike | None") -> nn.Layer:
    """Chooses what runs: a name, a list to stack, a composition, or None.

    The head named like the setup's last adapter or fusion becomes active.
    """
    with _editing(model) as adapters:
        if setup is None:
            adapters.active = None
            adapters.switch_to(None)
            return model

        active = _resolve(adapters, as_setup(setup))
        heads = list(getattr(model, "heads", ()))
        _check_branches(adapters, branches(active), heads)
        adapters.active = active
        first_branch = adapters.branches[0]
        adapters.switch_to(first_branch)
        if last_name(first_branch) in heads:
            model.use_head(last_name(first_branch))
    return model


def train_adapter(model: nn.Layer, setup: SetupLike, *, with_members: bool = False) -> nn.Layer:
    """Activates the setup, and freezes all but it and the heads. A fusion's members train only `with_members`."""
    set_active_adapters(model, as_setup(setup))
    adapters = ensure_adapters(model)
    trained = set(names_in(adapters.active))
    if not with_members:
        for inner in walk(adapters.active):
            if isinstance(inner, Fuse):
                trained -= set(member_names(inner))
    freeze_all_but_heads(model)
    for name in trained:
        adapters[name].set_trained(True)
    return model


def freeze_adapter(model: nn.Layer, name: str) -> nn.Layer:
    """Stops training an adapter or a fusion. It still runs while it is active."""
    with _editing(model) as adapters:
        adapters.require(name).set_trained(False)
    return model


def delete_adapter(model: nn.Layer, name: str) -> nn.Layer:
    """Deletes an adapter or a fusion. If it was active, nothing is afterwards. Its head stays."""
    with _editing(model) as adapters:
        adapters.require(name)
        for other_name, module in adapters.items():
            if name in member_names(module.fuse):
                raise UserError(f"The fusion {other_name!r} uses {name!r}. Delete that first.")
        if name in names_in(adapters.active):
            set_active_adapters(model, None)
        del adapters[name]
    return model


@contextmanager
def watch_fusion(model: nn.Layer) -> Iterator[FusionWatch]:
    """Notes the attention weights of the passes that run meanwhile."""
    with _editing(model) as adapters:
        previous = adapters.watch
        adapters.watch = FusionWatch()
        try:
            yield adapters.watch
        finally:
            adapters.watch = previous


def ensure_adapters(model: nn.Layer) -> Adapters:
    """The model's adapters. At first there are none but that of `add_lora`, if any, which gets the name `lora`."""
    adapters = adapters_of(model)
    if adapters is not None:
        return adapters
    if has_prefix(model):
        raise UserError("A model with a tuned prefix takes no adapter. Start from its base model.")
    has_adapted_table = any(isinstance(layer, StandIn) for layer in tables_of(model).values())
    if has_adapted_table or (lora_layers(model) and whole_weights(model)):
        raise UserError(
            "The model's LoRA also trains tokens or whole layers, which a named adapter cannot hold. Export it merged, "
            "and start from that."
        )
    adapters = Adapters(model)
    backbone = backbone_of(model)
    backbone_lora = lora_layers(backbone)
    if lora_layers(model).keys() != {f"{model.base_model_prefix}.{path}" for path in backbone_lora}:
        raise UserError("The model has LoRA weights outside its backbone. Export it merged, and start from that.")
    lora_config = lora_config_of(backbone)
    if lora_config is not None:
        adapters["lora"] = LoraModule(lora_config, backbone, backbone_lora)
        adapters.active = "lora"
        adapters.running = "lora"
    backbone.adapters = adapters
    patch_layer_norms(model)
    return adapters


def add_module(
    model: nn.Layer, name: str, config: AdapterConfig, fuse: Fuse | None = None, seed: int = 0
) -> AdapterModule:
    """Adds an adapter or a fusion. Its first weights depend on the seed and the name, so that no two start alike."""
    with _editing(model) as adapters:
        check_name(name, "an adapter or a fusion")
        # Each gets a file, and some file systems ignore case.
        if name.casefold() in [taken.casefold() for taken in adapters]:
            raise UserError(f"The model already has {name!r}. Choose another name, or call delete_adapter first.")
        random = np.random.RandomState([seed, *name.encode()])
        module = build_module(model, adapters, config, fuse, random)
        adapters[name] = module
    return module


def keep_only_lora(model: nn.Layer) -> None:
    """For export: leaves the model as `add_lora` would have. No other adapter can be merged into its weights."""
    if has_prefix(model):
        raise UserError("A prefix-tuning run cannot be exported. Use it with generate or load_model.")
    adapters = adapters_of(model)
    if adapters is None:
        return
    if not _is_lora(adapters, adapters.active):
        raise UserError(
            f"The run's adapters ({adapters.active!r}) add layers that transformers lacks, so they cannot be exported. "
            "Load the run with load_model, or train with adapter=lora, which merges."
        )
    adapters.clear()
    _remove_if_empty(model)


@contextmanager
def _editing(model: nn.Layer) -> Iterator[Adapters]:
    try:
        yield ensure_adapters(model)
    finally:
        _remove_if_empty(model)


def _remove_if_empty(model: nn.Layer) -> None:
    """A model without adapters is a plain one again."""
    adapters = adapters_of(model)
    if adapters is not None and len(adapters) == 0:
        for hooks in adapters.hooks:
            hooks.remove()
        del backbone_of(model).adapters


def _is_lora(adapters: Adapters, setup: Setup | None) -> bool:
    return isinstance(setup, str) and isinstance(adapters[setup], LoraModule)


def _resolve(adapters: Adapters, setup: Setup) -> Setup:
    """The setup with each fusion's name replaced by its Fuse, once the model is known to have all that it names."""
    if isinstance(setup, str):
        return adapters.require(setup).fuse or setup
    if isinstance(setup, Fuse):
        known = adapters.require(setup.name).fuse
        if known != setup:
            raise UserError(
                f"The model's {setup.name!r} is {known or 'an adapter'}, not {setup!r}. Call add_fusion for it."
            )
    if isinstance(setup, Average):
        check_mixable(adapters, setup)
    members = [_resolve(adapters, member) for member in setup.members]
    return type(setup)(*members, **setup.options())


def _check_branches(adapters: Adapters, setups: Sequence[Setup], heads: Sequence[str]) -> None:
    for setup in setups:
        lora_count = sum(_is_lora(adapters, inner) for inner in walk(setup))
        if lora_count > 1:
            raise UserError(f"One LoRA runs at a time, and {setup!r} has {lora_count}. Remove one, or use Parallel.")
    ends = [last_name(setup) for setup in setups]
    each_has_own_head = len(set(ends) & set(heads)) == len(ends)
    if len(setups) > 1 and not each_has_own_head:
        raise UserError(
            f"Parallel sends each member to its own head, named like it: {', '.join(ends)}. The model's heads "
            f"are: {', '.join(heads) or 'none'}. Call add_head(model, kind, name=...) for each member."
        )
