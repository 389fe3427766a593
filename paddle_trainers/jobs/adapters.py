"""The adapters that a run's settings ask for."""

from typing import Any

from paddle_trainers.adapters.composition import Fuse, Stack, last_name
from paddle_trainers.adapters.manage import add_module, ensure_adapters, freeze_adapter, train_adapter
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.checkpoint.adapters.files import load_adapter, main_name
from paddle_trainers.checkpoint.adapters.index import read_saved
from paddle_trainers.console import say
from paddle_trainers.errors import UserError
from paddle_trainers.models.hub import model_folder
from paddle_trainers.trainers.adapter import AdapterTrainer, Seq2SeqAdapterTrainer


def trainer_class(model: Any, plain: Any) -> Any:
    """`plain`, or for a model with adapters the trainer that extends it."""
    if adapters_of(model) is None:
        return plain
    return Seq2SeqAdapterTrainer if getattr(model.config, "is_encoder_decoder", False) else AdapterTrainer


def _fuse(model: Any, folders: list[str], name: str) -> Fuse:
    """Loads each folder's adapter. A name that is taken gets a number."""
    members: list[str] = []
    for folder in folders:
        saved = read_saved(model_folder(folder))
        own, taken = main_name(saved), {x.casefold() for x in (name, *ensure_adapters(model))}
        if not saved.foreign and saved.active != own:
            raise UserError(f"{folder} runs {saved.active!r}, and fuse_adapters takes runs of one adapter. Remove it.")
        names = (own, *(f"{own}-{number}" for number in range(2, len(taken) + 3)))
        members.append(next(x for x in names if x.casefold() not in taken))
        load_adapter(model, folder, load_as=members[-1], with_head=False)
    return Fuse(*members, name=name)


def with_adapters(model: Any, args: Any) -> Any:
    """Adds what `adapter` or `fuse_adapters` asks for, on top of any adapters that the model came with."""
    config, name = args.adapter_config(), args.adapter_name or args.task
    if config is None and adapters_of(model) is None:
        return model
    held = ensure_adapters(model)
    if len(held.branches) > 1:
        raise UserError(f"{args.model_name_or_path} runs {held.active!r}. Use AdapterTrainer from Python for that.")
    if config is None or name in held:
        if held.active is None:
            raise UserError(f"{args.model_name_or_path} has no active adapter. Set adapter to add one.")
        if config is not None and (args.fuse_adapters or (name, config) != (last_name(held.active), held[name].config)):
            raise UserError(
                f"{args.model_name_or_path} has its own {name!r}, with other settings. Remove the adapter keys to "
                "train that further, or set adapter_name to stack a new one on it."
            )
        held[last_name(held.active)].set_trained(True)
    else:
        below, fuse = held.active, _fuse(model, args.fuse_adapters, name) if args.fuse_adapters else None
        add_module(model, name, config, fuse, args.seed)
        if hasattr(model, "heads"):
            model.put_head(model.heads.pop(model.active_head), name)
        train_adapter(model, name if below is None else Stack(below, name))
        for other in set(held) - {name}:
            freeze_adapter(model, other)
    size = sum(int(parameter.size) for parameter in held.parameters() if not parameter.stop_gradient)
    say(f"Adapters: {held.active!r}, with {size:,} trained weights on a frozen backbone.")
    return model
