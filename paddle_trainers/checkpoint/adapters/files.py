"""Saves adapters, fusions and heads, and loads them onto a model."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers import __version__
from paddle_trainers.adapters.composition import Fuse, Setup, last_name, member_names, names_in
from paddle_trainers.adapters.manage import add_module, delete_adapter, ensure_adapters, set_active_adapters
from paddle_trainers.adapters.modules import AdapterModule, adapters_of
from paddle_trainers.adapters.sites import sites_of
from paddle_trainers.checkpoint import manifest
from paddle_trainers.checkpoint.adapters import index, lora_folder
from paddle_trainers.checkpoint.adapters.lora_files import base_name_of
from paddle_trainers.checkpoint.adapters.saved import SavedAdapters
from paddle_trainers.checkpoint.adapters.stored_forms import config_kind, config_to_json, format_version, setup_to_json
from paddle_trainers.config.adapter_types import check_name
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import nn, paddle
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.frozen.layers import quantization_record
from paddle_trainers.models.head_spec import describe_heads
from paddle_trainers.models.hub import model_folder
from paddle_trainers.models.tensors import fill, to_array
from paddle_trainers.models.weights import NamedArray, write_weights
from paddle_trainers.runners.task_model import as_task_model
from paddle_trainers.storage import staged, write_json


def save_adapter(model: nn.Layer, folder: str | os.PathLike[str], name: str, *, with_head: bool = True) -> None:
    """Writes an adapter, or a fusion with its members, and the head of that name, to a folder that is new or empty."""
    adapters = adapters_of(model)
    if adapters is None:
        raise UserError("The model has no adapters to save. Call add_adapter first.")
    setup = adapters.require(name).fuse or name
    target = Path(folder).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Remove it, or choose another.")
    modules = {key: module for key, module in adapters.items() if key in names_in(setup)}
    heads = {key: head for key, head in _heads_of(model).items() if with_head and key == name}
    with staged(target) as partial:
        partial.mkdir()
        _write(model, partial, modules, heads, setup)


def load_adapter(
    model: nn.Layer,
    folder: str | os.PathLike[str],
    name: str | None = None,
    *,
    load_as: str | None = None,
    with_head: bool = True,
) -> nn.Layer:
    """Adds a saved adapter, frozen and not yet active, with the head of its name. Use the model that comes back.

    `name` picks one of several in the folder, and `load_as` renames it. A fusion brings members that the model lacks.
    """
    saved = _open(model_folder(folder), model)
    name = main_name(saved) if name is None else check_name(name, "an adapter or a fusion")
    if name not in saved.modules:
        raise UserError(f"{folder} has no {name!r}.{nearest(name, saved.modules)} It has: {', '.join(saved.modules)}.")

    present = list(adapters_of(model) or ())
    members = member_names(saved.modules[name].fuse)
    new_names = {member: member for member in members if member in saved.modules and member not in present}
    new_names[name] = load_as or name
    # The library stores a head beside its adapter under any name.
    head = saved.active_head if saved.from_library and len(saved.modules) == 1 else name
    added = []
    try:
        for saved_name, new_name in new_names.items():
            _load_module(model, saved, saved_name, new_name)
            added.append(new_name)
        if with_head and head in saved.heads:
            model = _load_head(model, saved, head, new_names[name])
    except UserError:
        for new_name in reversed(added):
            delete_adapter(model, new_name)
        raise
    return model


def write_all(model: nn.Layer, folder: Path) -> None:
    """Every adapter, fusion and head, for a checkpoint or a run's result."""
    adapters = ensure_adapters(model)
    _write(model, folder, dict(adapters.items()), _heads_of(model), adapters.active)


def load_all(model: nn.Layer, folder: Path) -> nn.Layer:
    """The model with all that the folder holds, and no other heads, as it was when saved. Its backbone is frozen."""
    saved = _open(folder, model)
    for parameter in model.parameters():
        parameter.stop_gradient = True
    for name, stored in saved.modules.items():
        _load_module(model, saved, name, name).set_trained(stored.trained)
    if saved.heads and hasattr(model, "heads"):
        model.heads.clear()
    for name in saved.heads:
        model = _load_head(model, saved, name, name)
    if saved.from_library:
        return set_active_adapters(model, main_name(saved))
    set_active_adapters(model, saved.active)
    if saved.active_head:
        model.use_head(saved.active_head)
    return model


def refill(model: nn.Layer, folder: Path) -> None:
    """Sets the model's own adapters, fusions and heads to a checkpoint's values."""
    saved = index.read_saved(folder, model)
    _check_backbone(model, saved)
    for name, module in ensure_adapters(model).items():
        arrays = saved.modules[name].read_arrays() if name in saved.modules else []
        _fill(module.weights(), arrays, repr(name), saved)
    for name, head in _heads_of(model).items():
        arrays = saved.heads[name].read_arrays() if name in saved.heads else []
        _fill(head.state_dict(), arrays, f"the head {name!r}", saved)


def main_name(saved: SavedAdapters) -> str:
    """The adapter or fusion that a folder is about: its only one, or the one that runs last."""
    active = saved.active
    if saved.from_library and len(saved.modules) > 1 and saved.modules[str(active)].fuse is None:
        active = None  # the library records no setup, so only a fusion tells what its members are for
    if active is None:
        raise UserError(f"{saved.folder} holds these adapters: {', '.join(saved.modules) or 'none'}. Name one.")
    return last_name(active)


def _heads_of(model: nn.Layer) -> dict[str, nn.Layer]:
    return dict(getattr(model, "heads", {}).items())


def _describe_backbone(model: nn.Layer) -> dict[str, Any]:
    return {
        "model_type": model.config.model_type,
        "hidden_size": family_of_model(model).hidden_size(model.config),
        "layers": sites_of(model)[-1].layer + 1,
        "digest": getattr(model, "base_digest", None),
    }


def _write(
    model: nn.Layer,
    folder: Path,
    modules: Mapping[str, AdapterModule],
    heads: Mapping[str, nn.Layer],
    active: Setup | None,
) -> None:
    for name, head in heads.items():
        _write_tensors(folder / index.file_name("head", name), head.state_dict())
    entries = {}
    for name, module in modules.items():
        kind = config_kind(module.config)
        _write_tensors(folder / index.file_name(kind, name), module.weights())
        entries[name] = {
            "kind": kind,
            "config": config_to_json(module.config),
            "fuse": setup_to_json(module.fuse),
            "trained": module.is_trained,
        }

    task_head = None
    if heads:
        active_head = model.active_head if model.active_head in heads else next(iter(heads))
        task_head = describe_heads({name: head.spec for name, head in heads.items()}, active_head)
    record = {
        "format_version": max((format_version(module.config) for module in modules.values()), default=1),
        "paddle_trainers_version": __version__,
        "base_model_name_or_path": base_name_of(model),
        "backbone": _describe_backbone(model),
        "active": setup_to_json(active),
        "parts": entries,
        "task_head": task_head,
        **quantization_record(model),
    }
    if getattr(model, "base_revision", None):
        record["revision"] = model.base_revision
    write_json(folder / index.INDEX_FILE, record)


def _write_tensors(path: Path, tensors: Mapping[str, paddle.Tensor]) -> None:
    arrays = {name: to_array(tensor) for name, tensor in tensors.items()}
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise UserError(f"{name} of {path.name} is not finite, so nothing is saved. Lower learning_rate.")
    write_weights(path, arrays)


def _open(folder: Path, model: nn.Layer) -> SavedAdapters:
    if (folder / manifest.MANIFEST).exists():
        manifest.verify(folder)
    if lora_folder.is_lora_folder(folder) and not index.is_adapter_folder(folder):
        saved = lora_folder.read_as_named_adapter(folder, model)
    else:
        saved = index.read_saved(folder, model)
    _check_backbone(model, saved)
    return saved


def _check_backbone(model: nn.Layer, saved: SavedAdapters) -> None:
    differences = manifest.differences(saved.backbone, _describe_backbone(model))
    own_name = getattr(model, "base_name", None) or ""
    saved_name = saved.base_name
    if saved.from_library and saved_name and Path(saved_name).name.lower() != Path(own_name).name.lower():
        # The library notes only a name, which says little where either is a folder's.
        own_is_from_hub = own_name and not os.path.isabs(own_name)
        saved_is_from_hub = "/" in saved_name and not saved_name.startswith((".", "/"))
        if own_is_from_hub and saved_is_from_hub:
            differences.append(f"the model is {own_name}")
        elif not differences:
            notice(f"{saved.folder} is for {saved_name}. Check that this model, {own_name}, has the same weights.")
    if differences:
        raise UserError(
            f"The adapters in {saved.folder} belong to another backbone: {'; '.join(differences)}. Load them onto "
            f"{saved_name or 'the model that they were trained on'}, as it was then."
        )


def _fill(tensors: Mapping[str, paddle.Tensor], arrays: Iterable[NamedArray], what: str, saved: SavedAdapters) -> None:
    unused = fill(tensors, arrays, Path(f"{saved.folder} ({what})"))
    if saved.from_library:  # which also gives a fusion weights in the layers that all its members leave out
        unused = [name for name in unused if not name.partition(".")[2].startswith(("query_", "key_", "value_"))]
    if unused:
        raise UserError(f"{saved.folder} holds {unused[0]}, for which {what} has no place. Restore it from its source.")


def _load_module(model: nn.Layer, saved: SavedAdapters, name: str, new_name: str) -> AdapterModule:
    """Adds it frozen, or raises and leaves the model as it was."""
    stored = saved.modules[name]
    fuse = None if stored.fuse is None else Fuse(*stored.fuse.members, name=new_name)
    module = add_module(model, new_name, stored.config, fuse)
    tensors = module.weights()
    if saved.from_library:  # which does not store how far a fusion's temperature has fallen
        tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(".steps")}
    try:
        _fill(tensors, stored.read_arrays(), repr(name), saved)
    except UserError:
        delete_adapter(model, new_name)
        raise
    module.set_trained(False)
    return module


def _load_head(model: nn.Layer, saved: SavedAdapters, name: str, new_name: str) -> nn.Layer:
    needs_lm_head = any(head.spec.kind == "yes_no" for head in saved.heads.values())
    model = as_task_model(model, keep_lm_head=needs_lm_head)
    stored = saved.heads[name]
    head = model.new_head(stored.spec)
    _fill(head.state_dict(), stored.read_arrays(), f"the head {name!r}", saved)
    model.put_head(head, new_name)
    return model
