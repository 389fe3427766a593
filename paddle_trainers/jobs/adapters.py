"""The adapters that a run's settings ask for."""

from collections.abc import Iterable
from itertools import count

from paddle_trainers.adapters.composition import Fuse, Stack, last_name
from paddle_trainers.adapters.manage import add_module, ensure_adapters, freeze_adapter, train_adapter
from paddle_trainers.adapters.modules import Adapters, adapters_of
from paddle_trainers.checkpoint.adapters.files import load_adapter, main_name
from paddle_trainers.checkpoint.adapters.index import read_saved
from paddle_trainers.config.adapter_types import AdapterConfig
from paddle_trainers.console import say
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.hub import model_folder
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.trainers.arguments import FinetuneArguments


def with_adapters(model: paddle.nn.Layer, args: FinetuneArguments) -> paddle.nn.Layer:
    """Adds what `adapter` or `fuse_adapters` asks for, on top of any adapters that the model came with."""
    config = args.adapter_config()
    if config is None and adapters_of(model) is None:
        return model
    adapters = ensure_adapters(model)
    if len(adapters.branches) > 1:
        raise UserError(f"{args.model_name_or_path} runs {adapters.active!r}. Use AdapterTrainer from Python for that.")
    name = args.adapter_name or args.task
    if config is None or name in adapters:
        _train_further(adapters, name, config, args)
    else:
        _stack_new(model, name, config, args)
    size = sum(int(parameter.size) for parameter in adapters.parameters() if not parameter.stop_gradient)
    say(f"Adapters: {adapters.active!r}, with {size:,} trained weights on a frozen backbone.")
    return model


def _train_further(adapters: Adapters, name: str, config: AdapterConfig | None, args: FinetuneArguments) -> None:
    """Unfreezes the model's own top adapter. Settings that are given must be the ones that it has."""
    if adapters.active is None:
        raise UserError(f"{args.model_name_or_path} has no active adapter. Set adapter to add one.")
    top = last_name(adapters.active)
    if config is not None and (args.fuse_adapters or name != top or config != adapters[name].config):
        raise UserError(
            f"{args.model_name_or_path} has its own {name!r}, with other settings. Remove the adapter keys to "
            "train that further, or set adapter_name to stack a new one on it."
        )
    adapters[top].set_trained(True)


def _stack_new(model: paddle.nn.Layer, name: str, config: AdapterConfig, args: FinetuneArguments) -> None:
    adapters = ensure_adapters(model)
    below = adapters.active
    fuse = _load_members(model, args.fuse_adapters, name) if args.fuse_adapters else None
    add_module(model, name, config, fuse, args.seed)
    if isinstance(model, TaskModel):  # a head goes with the adapter of its name
        model.put_head(model.heads.pop(model.active_head), name)
    train_adapter(model, name if below is None else Stack(below, name))
    for other in set(adapters) - {name}:
        freeze_adapter(model, other)


def _load_members(model: paddle.nn.Layer, folders: list[str], fusion_name: str) -> Fuse:
    members = []
    for folder in folders:
        saved = read_saved(model_folder(folder))
        saved_name = main_name(saved)
        if not saved.from_library and saved.active != saved_name:
            raise UserError(f"{folder} runs {saved.active!r}, and fuse_adapters takes runs of one adapter. Remove it.")
        name = _free_name(saved_name, [fusion_name, *ensure_adapters(model)])
        load_adapter(model, folder, load_as=name, with_head=False)
        members.append(name)
    return Fuse(*members, name=fusion_name)


def _free_name(name: str, taken: Iterable[str]) -> str:
    """The name itself, or with a number if it is taken."""
    folded = {other.casefold() for other in taken}
    if name.casefold() not in folded:
        return name
    numbered = (f"{name}-{number}" for number in count(2))
    return next(candidate for candidate in numbered if candidate.casefold() not in folded)
