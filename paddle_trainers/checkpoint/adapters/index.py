"""adapters.json lists a folder's adapters, fusions and heads. Each has a safetensors file, and the backbone none.

Imports no Paddle.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_trainers import __version__
from paddle_trainers.checkpoint.adapters.library_files import config_files, read_library_folder
from paddle_trainers.checkpoint.adapters.saved import SavedAdapters, SavedHead, SavedModule
from paddle_trainers.checkpoint.adapters.stored_forms import config_from_json, fuse_from_json, setup_from_json
from paddle_trainers.config.adapter_types import check_name
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.models.head_spec import heads_in
from paddle_trainers.models.weights import read_weights
from paddle_trainers.storage import read_json_object

if TYPE_CHECKING:
    from paddle.nn import Layer

FORMAT_VERSION = 2
INDEX_FILE = "adapters.json"
_FILE_PREFIXES = {"bottleneck": "adapter", "lora": "adapter", "fusion": "fusion", "head": "head"}


def file_name(kind: str, name: str) -> str:
    check_name(name, f"a {kind}")
    return f"{_FILE_PREFIXES[kind]}-{name}.safetensors"


def is_adapter_folder(folder: Path) -> bool:
    """Ours, or the adapters library's. A whole model is not one, whatever its subfolders hold."""
    if (folder / INDEX_FILE).exists():
        return True
    return not (folder / "config.json").exists() and bool(config_files(folder))


def _read_own(folder: Path) -> SavedAdapters:
    index = read_json_object(folder / INDEX_FILE)
    if index["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer paddle-trainers. Upgrade the package.")
    version = index["paddle_trainers_version"]
    if version != __version__:
        notice(f"{folder} was written by paddle-trainers {version}, and this is {__version__}.")

    saved = SavedAdapters(folder, index["base_model_name_or_path"], dict(index["backbone"]))
    if index["active"] is not None:
        saved.active = setup_from_json(index["active"])
    for name, entry in index["parts"].items():
        config = config_from_json(entry["kind"], entry["config"])
        read_arrays = partial(read_weights, [folder / file_name(entry["kind"], name)])
        saved.modules[name] = SavedModule(config, read_arrays, fuse_from_json(entry["fuse"]), entry["trained"])
    if index["task_head"]:
        specs, saved.active_head = heads_in({**saved.backbone, "task_head": index["task_head"]}, folder)
        for name, spec in specs.items():
            saved.heads[name] = SavedHead(spec, partial(read_weights, [folder / file_name("head", name)]))
    return saved


def read_saved(folder: Path, model: Layer | None = None) -> SavedAdapters:
    """Reads no weights yet. `model` is the one that they are meant for."""
    if not is_adapter_folder(folder):
        raise UserError(
            f"{folder} holds no adapter: it has neither {INDEX_FILE} nor the adapters library's adapter_config.json. "
            "Name the output_dir of a run with adapter set, or a folder from save_adapter."
        )
    if not (folder / INDEX_FILE).exists():
        return read_library_folder(folder, model)
    try:
        return _read_own(folder)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{folder / INDEX_FILE} is damaged ({error!r}). Restore it from its source.") from error


def base_of_adapters(folder: Path) -> str:
    """The model that the adapters were trained on."""
    base = read_saved(folder).base_name
    if not isinstance(base, str) or not base or (Path(base).is_dir() and is_adapter_folder(Path(base))):
        raise UserError(f"{folder} names no base model. Load that yourself, and call load_adapter(model, folder).")
    return base
