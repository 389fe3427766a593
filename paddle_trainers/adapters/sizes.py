"""How many weights LoRA or an adapter would have. It reads only shapes, so the model needs no memory for its own."""

from collections.abc import Sequence

from paddle_trainers.adapters.build import bottleneck_sites
from paddle_trainers.adapters.layers import Bottleneck, Fusion
from paddle_trainers.adapters.lora import lora_targets, possible_targets
from paddle_trainers.adapters.sites import backbone_of
from paddle_trainers.adapters.stand_in import projection_in
from paddle_trainers.adapters.vocabulary import HEAD, as_head, tables_of
from paddle_trainers.config.adapter_types import AdapterConfig, BottleneckConfig, FusionConfig, LoraConfig
from paddle_trainers.framework import nn, paddle
from paddle_trainers.models.families import family_of_model


def lora_size(model: nn.Layer, config: LoraConfig, whole: Sequence[paddle.Tensor] = ()) -> int:
    """Without the weights that are trained `whole`."""
    tables = tables_of(model)
    layers = possible_targets(model)
    size = 0
    for path, own in lora_targets(model, config, whole).items():
        is_embedding = path in tables and path != HEAD
        frozen = as_head(path, layers[path]) if is_embedding else projection_in(layers[path])
        size += own.rank * (frozen.in_features + frozen.out_features)
        if config.use_dora:
            size += frozen.in_features if is_embedding else frozen.out_features
    return size


def module_size(model: nn.Layer, config: AdapterConfig, members: Sequence[AdapterConfig] = ()) -> int:
    """Of a named adapter, or of a fusion without its `members`."""
    if isinstance(config, LoraConfig):
        return lora_size(backbone_of(model), config)
    width = family_of_model(model).hidden_size(model.config)
    if isinstance(config, FusionConfig):
        bottlenecks = [member for member in members if isinstance(member, BottleneckConfig)]
        sites = {site.name for member in bottlenecks for site in bottleneck_sites(model, member)}
        return len(sites) * Fusion.weight_count(config, width)
    inner_widths = [config.inner_width(site.layer, width) for site in bottleneck_sites(model, config)]
    return sum(Bottleneck.weight_count(config, width, inner) for inner in inner_widths)
