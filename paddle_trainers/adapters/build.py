"""Makes the layers of a new adapter or fusion for a model."""

import numpy as np

from paddle_trainers.adapters.composition import Average, Fuse, member_names
from paddle_trainers.adapters.layers import Bottleneck, Fusion
from paddle_trainers.adapters.lora import new_lora_layers
from paddle_trainers.adapters.modules import AdapterModule, Adapters, LoraModule
from paddle_trainers.adapters.sites import ATTENTION, FEED_FORWARD, Site, backbone_of, sites_of
from paddle_trainers.config.adapter_types import AdapterConfig, BottleneckConfig, FusionConfig, LoraConfig
from paddle_trainers.errors import UserError
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.projection import compute_dtype
from paddle_trainers.models.families import family_of_model


def build_module(
    model: nn.Layer, adapters: Adapters, config: AdapterConfig, fuse: Fuse | None, random: np.random.RandomState
) -> AdapterModule:
    """A fusion needs `fuse`, whose members are among `adapters`. The model is not changed."""
    backbone = backbone_of(model)
    if isinstance(config, LoraConfig):
        return LoraModule(config, backbone, new_lora_layers(backbone, config, random))
    dtype = compute_dtype(backbone.parameters()[0])
    if isinstance(config, FusionConfig):
        assert fuse is not None
        return AdapterModule(config, _fusions(model, adapters, fuse, config, dtype, random), fuse)
    return AdapterModule(config, _bottlenecks(model, config, dtype, random))


def check_mixable(adapters: Adapters, mixture: Fuse | Average) -> None:
    for name in member_names(mixture):
        if not isinstance(adapters.require(name).config, BottleneckConfig):
            raise UserError(f"{type(mixture).__name__} mixes the outputs of bottleneck adapters, and {name!r} is none.")


def bottleneck_sites(model: nn.Layer, config: BottleneckConfig) -> list[Site]:
    family = family_of_model(model)
    sites = sites_of(model)
    last_layer = sites[-1].layer
    last_named = max(config.named_layers(), default=0)
    if last_named > last_layer:
        raise UserError(f"The adapter's options name layer {last_named}, and the model's last is {last_layer}.")
    if config.use_gating and not family.is_encoder:
        raise UserError("use_gating averages over a row, which would show a decoder its later tokens. Remove it.")

    is_wanted = {ATTENTION: config.mh_adapter, FEED_FORWARD: config.output_adapter}
    chosen = [site for site in sites if is_wanted[site.sublayer] and site.layer not in config.leave_out]
    if not chosen:
        raise UserError("The adapter's options leave it no place in the model. Check leave_out and output_adapter.")
    return chosen


def _bottlenecks(
    model: nn.Layer, config: BottleneckConfig, dtype: paddle.dtype, random: np.random.RandomState
) -> dict[str, Bottleneck]:
    width = family_of_model(model).hidden_size(model.config)
    return {
        site.name: Bottleneck(config, width, config.inner_width(site.layer, width), dtype, random)
        for site in bottleneck_sites(model, config)
    }


def _fusions(
    model: nn.Layer,
    adapters: Adapters,
    fuse: Fuse,
    config: FusionConfig,
    dtype: paddle.dtype,
    random: np.random.RandomState,
) -> dict[str, Fusion]:
    """One at each site where any member has a layer."""
    check_mixable(adapters, fuse)
    family = family_of_model(model)
    width = family.hidden_size(model.config)
    attention_dropout = family.attention_dropout(model.config)
    members = [adapters[name] for name in member_names(fuse)]
    return {
        site.name: Fusion(config, width, attention_dropout, dtype, random)
        for site in sites_of(model)
        if any(site.name in member for member in members)
    }
