"""Saves adapters, fusions and heads, and loads them onto a model."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers import __version__
from paddle_trainers.adapters.composition import Fuse, Setup, as_json, last_name, names_in
from paddle_trainers.adapters.manage import add_module, delete_adapter, ensure_adapters, set_active_adapters, width_of
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.adapters.sites import sites_of
from paddle_trainers.checkpoint import manifest
from paddle_trainers.checkpoint.adapters import index
from paddle_trainers.checkpoint.adapters.lora_files import is_lora_folder, saved_lora
from paddle_trainers.checkpoint.adapters.saved import Arrays, Saved
from paddle_trainers.config.adapter_types import KINDS, check_name
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.models.head_spec import describe_heads
from paddle_trainers.models.hub import model_folder
from paddle_trainers.models.tensors import fill, to_array
from paddle_trainers.models.weights import write_weights
from paddle_trainers.runners.task_model import as_task_model
from paddle_trainers.storage import staged, write_json

_FUSION = ("query_", "key_", "value_")


def _backbone(model: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width_of(model), "layers": sites_of(model)[-1].layer + 1}
    return {"model_type": model.config.model_type, **sizes, "digest": getattr(model, "base_digest", None)}


def _write(model: Any, folder: Path, names: Iterable[str], heads: Mapping[str, Any], active: Setup | None) -> None:
    held, parts = ensure_adapters(model), {}
    files = {index.file_name("head", name): head.state_dict() for name, head in heads.items()}
    for name, part in ((name, held[name]) for name in names):
        kind = next(kind for kind, cls in KINDS.items() if isinstance(part.config, cls))
        parts[name] = {
            "kind": kind,
            "config": asdict(part.config),
            "fuse": as_json(part.fuse),
            "trained": part.is_trained,
        }
        files[index.file_name(kind, name)] = part.weights()
    for file, tensors in files.items():
        arrays = {name: to_array(tensor) for name, tensor in tensors.items()}
        for name in (name for name, array in arrays.items() if not np.isfinite(array).all()):
            raise UserError(f"{name} of {file} is not finite, so nothing is saved. Lower learning_rate.")
        write_weights(folder / file, arrays)
    record = {"format_version": index.FORMAT_VERSION, "paddle_trainers_version": __version__}
    record |= {"base_model_name_or_path": getattr(model, "base_name", None), "backbone": _backbone(model)}
    specs = {name: head.spec for name, head in heads.items()}
    described = (
        describe_heads(specs, model.active_head if model.active_head in specs else [*specs][0]) if specs else None
    )
    write_json(folder / index.INDEX_FILE, {**record, "active": as_json(active), "parts": parts, "task_head": described})


def write_all(model: Any, folder: Path) -> None:
    """Every adapter, fusion and head, for a checkpoint or a run's result."""
    held = ensure_adapters(model)
    _write(model, folder, held.keys(), dict(getattr(model, "heads", {}).items()), held.active)


def save_adapter(model: Any, folder: str | os.PathLike[str], name: str, *, with_head: bool = True) -> None:
    """Writes an adapter, or a fusion with its members, and the head of that name, to a folder that is new or empty."""
    if (held := adapters_of(model)) is None:
        raise UserError("The model has no adapters to save. Call add_adapter first.")
    setup, target = held.part(name).fuse or name, Path(folder).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Remove it, or choose another.")
    heads = {name: model.heads[name]} if with_head and name in getattr(model, "heads", {}) else {}
    with staged(target) as partial:
        partial.mkdir()
        _write(model, partial, [key for key in held if key in names_in(setup)], heads, setup)


def _check_backbone(model: Any, saved: Saved) -> None:
    changed, own = manifest.differences(saved.backbone, _backbone(model)), getattr(model, "base_name", None) or ""
    if saved.foreign and saved.base_name and Path(saved.base_name).name.lower() != Path(own).name.lower():
        # The library notes only a name, which says little where either is a folder's.
        if own and not os.path.isabs(own) and not saved.base_name.startswith((".", "/")) and "/" in saved.base_name:
            changed.append(f"the model is {own}")
        elif not changed:
            notice(f"{saved.folder} is for {saved.base_name}. Check that this model, {own}, has the same weights.")
    if changed:
        raise UserError(
            f"The adapters in {saved.folder} belong to another backbone: {'; '.join(changed)}. Load them onto "
            f"{saved.base_name or 'the model that they were trained on'}, as it was then."
        )


def _fill(tensors: Mapping[str, Any], arrays: Arrays, what: str, saved: Saved) -> None:
    unused = fill(tensors, arrays(), Path(f"{saved.folder} ({what})"))
    # The library also gives a fusion weights in the layers that all its members leave out.
    if unused := [name for name in unused if not (saved.foreign and name.partition(".")[2].startswith(_FUSION))]:
        raise UserError(f"{saved.folder} holds {unused[0]}, for which {what} has no place. Restore it from its source.")


def _load_part(model: Any, saved: Saved, name: str, called: str) -> None:
    stored = saved.parts[name]
    part = add_module(model, called, stored.config, stored.fuse and Fuse(*stored.fuse.members, name=called))
    tensors = {key: x for key, x in part.weights().items() if not (saved.foreign and key.endswith(".steps"))}
    try:
        _fill(tensors, stored.arrays, repr(name), saved)
    except UserError:
        delete_adapter(model, called)
        raise
    part.set_trained(False)


def _load_head(model: Any, saved: Saved, name: str, called: str) -> Any:
    spec, arrays = saved.heads[name]
    model = as_task_model(model, keep_lm_head=any(spec.kind == "yes_no" for spec, _ in saved.heads.values()))
    head = model.new_head(spec)
    _fill(head.state_dict(), arrays, f"the head {name!r}", saved)
    model.put_head(head, called)
    return model


def _open(folder: Path, model: Any) -> Saved:
    if (folder / manifest.MANIFEST).exists():
        manifest.verify(folder)
    is_lora = is_lora_folder(folder) and not index.is_adapter_folder(folder)
    _check_backbone(model, saved := (saved_lora if is_lora else index.read_saved)(folder, model))
    return saved


def main_name(saved: Saved) -> str:
    """The part that a folder is about: its only one, or the one that runs last."""
    if saved.active is None or (saved.foreign and len(saved.parts) > 1 and not saved.parts[str(saved.active)].fuse):
        raise UserError(f"{saved.folder} holds these adapters: {', '.join(saved.parts) or 'none'}. Name one.")
    return last_name(saved.active)


def load_adapter(
    model: Any,
    folder: str | os.PathLike[str],
    name: str | None = None,
    *,
    load_as: str | None = None,
    with_head: bool = True,
) -> Any:
    """Adds a saved adapter, frozen and not yet active, with the head of its name. Use the model that comes back.

    `name` picks one of several in the folder, and `load_as` renames it. A fusion brings members that the model lacks.
    """
    saved = _open(model_folder(folder), model)
    name = main_name(saved) if name is None else check_name(name, "an adapter or a fusion")
    if name not in saved.parts:
        raise UserError(f"{folder} has no {name!r}.{nearest(name, saved.parts)} It has: {', '.join(saved.parts)}.")
    added: list[str] = []
    held = list(adapters_of(model) or ())
    members = [key for key in names_in(saved.parts[name].fuse)[1:] if key in saved.parts and key not in held]
    try:
        for key, called in {**{key: key for key in members}, name: load_as or name}.items():
            _load_part(model, saved, key, called)
            added.append(called)
        # The library stores a head beside its adapter under any name.
        head = saved.active_head if saved.foreign and len(saved.parts) == 1 else name
        return _load_head(model, saved, head, load_as or name) if with_head and head in saved.heads else model
    except UserError:
        for called in reversed(added):
            delete_adapter(model, called)
        raise


def load_all(model: Any, folder: Path) -> Any:
    """The model with all that the folder holds, and no other heads, as it was when saved. Its backbone is frozen."""
    saved = _open(folder, model)
    for parameter in model.parameters():
        parameter.stop_gradient = True
    for name in saved.parts:
        _load_part(model, saved, name, name)
        ensure_adapters(model)[name].set_trained(saved.parts[name].trained)
    if saved.heads and hasattr(model, "heads"):
        model.heads.clear()
    for name in saved.heads:
        model = _load_head(model, saved, name, name)
    set_active_adapters(model, main_name(saved) if saved.foreign else saved.active)
    if saved.active_head and not saved.foreign:
        model.use_head(saved.active_head)
    return model


def refill(model: Any, folder: Path) -> None:
    """Sets the model's own adapters, fusions and heads to a checkpoint's values."""
    _check_backbone(model, saved := index.read_saved(folder, model))
    parts = {name: part.arrays for name, part in saved.parts.items()}
    heads = {name: arrays for name, (_, arrays) in saved.heads.items()}
    owned = [(repr(name), part.weights(), parts.get(name, tuple)) for name, part in ensure_adapters(model).items()]
    owned += [
        (f"the head {name!r}", head.state_dict(), heads.get(name, tuple))
        for name, head in getattr(model, "heads", {}).items()
    ]
    for what, tensors, arrays in owned:
        _fill(tensors, arrays, what, saved)
