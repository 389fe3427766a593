"""How many weights a run's LoRA or adapters have, from a model with no memory for its own."""

from typing import NamedTuple

from paddle_trainers.adapters.composition import last_name, member_names
from paddle_trainers.adapters.layer_names import modules_named
from paddle_trainers.adapters.sizes import lora_size, module_size
from paddle_trainers.adapters.vocabulary import as_head, tables_of
from paddle_trainers.checkpoint.adapters.files import main_name
from paddle_trainers.checkpoint.adapters.index import is_adapter_folder, read_saved
from paddle_trainers.checkpoint.adapters.lora_files import stored_lora_size
from paddle_trainers.checkpoint.adapters.saved import SavedAdapters
from paddle_trainers.checkpoint.model_folders import find_model
from paddle_trainers.config.adapter_types import AdapterConfig
from paddle_trainers.framework import nn
from paddle_trainers.jobs.inputs import model_name
from paddle_trainers.models.hub import model_folder
from paddle_trainers.models.tensors import weight_count
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.lora import wanted_lora


class AdapterSize(NamedTuple):
    trained: int = 0
    frozen: int = 0  # those of the adapters below the trained one, and of a fusion's members


def adapter_size(model: nn.Layer, args: FinetuneArguments) -> AdapterSize:
    """Refuses what the real model would. A run that trains all weights gets the size that `lora=true` would have."""
    name = args.adapter_name or args.task
    config = args.adapter_config()
    folder, base_name = find_model(model_name(args))
    if base_name is None:
        loaded = AdapterSize()
    elif is_adapter_folder(folder):
        saved = read_saved(folder)
        loaded = _saved_size(model, saved)
        config = None if name in saved.modules else config
    else:
        folder, _ = find_model(model_name(args), weights=True)
        loaded = AdapterSize(stored_lora_size(model, folder))

    if config is not None:
        members = [_member_config(each) for each in args.fuse_adapters or ()]
        member_weights = sum(module_size(model, member) for member in members)
        return AdapterSize(module_size(model, config, members), sum(loaded) + member_weights)
    if base_name is not None:
        return loaded
    if args.lora_path:
        return AdapterSize(stored_lora_size(model, model_folder(args.lora_path)))
    return AdapterSize(_new_lora_size(model, args) if args.lora or args.do_train else 0)


def _new_lora_size(model: nn.Layer, args: FinetuneArguments) -> int:
    whole = [weight for layer in modules_named(model, args.modules_to_save or ()) for weight in layer.parameters()]
    tokens = len(args.trainable_token_indices or ()) + len(args.additional_special_tokens or ())
    tables = [as_head(path, layer) for path, layer in tables_of(model).items()]
    row_weights = sum({id(table.weight): table.in_features for table in tables}.values())
    return lora_size(model, wanted_lora(args), whole) + weight_count(whole) + tokens * row_weights


def _saved_size(model: nn.Layer, saved: SavedAdapters) -> AdapterSize:
    """When they are trained further."""
    top = None if saved.active is None else last_name(saved.active)
    trained = 0
    frozen = 0
    for name, module in saved.modules.items():
        members = [saved.modules[member].config for member in member_names(module.fuse) if member in saved.modules]
        size = module_size(model, module.config, members)
        if module.trained or name == top:
            trained += size
        else:
            frozen += size
    return AdapterSize(trained, frozen)


def _member_config(name_or_path: str) -> AdapterConfig:
    saved = read_saved(model_folder(name_or_path))
    return saved.modules[main_name(saved)].config
