"""adapters.json lists a folder's adapters, fusions and heads. Each has a safetensors file, and the backbone none."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers import __version__
from paddle_trainers.adapters.composition import from_json
from paddle_trainers.checkpoint.adapters.library_files import config_files, read_library_folder
from paddle_trainers.checkpoint.adapters.saved import Saved, SavedPart
from paddle_trainers.config.adapter_types import KINDS, check_name
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.models.head_spec import heads_in
from paddle_trainers.models.weights import read_weights
from paddle_trainers.storage import read_json_object

FORMAT_VERSION = 1
INDEX_FILE = "adapters.json"


def file_name(kind: str, name: str) -> str:
    return f"{'adapter' if kind in ('bottleneck', 'lora') else kind}-{check_name(name, f'a {kind}')}.safetensors"


def is_adapter_folder(folder: Path) -> bool:
    """Ours, or the adapters library's. A whole model is not one, whatever its subfolders hold."""
    return (folder / INDEX_FILE).exists() or (not (folder / "config.json").exists() and bool(config_files(folder)))


def _arrays(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    return read_weights([path])


def _read_own(folder: Path) -> Saved:
    index = read_json_object(folder / INDEX_FILE)
    if index["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer paddle-trainers. Upgrade the package.")
    if (version := index["paddle_trainers_version"]) != __version__:
        notice(f"{folder} was written by paddle-trainers {version}, and this is {__version__}.")
    saved = Saved(folder, index["base_model_name_or_path"], dict(index["backbone"]), active=from_json(index["active"]))
    for name, part in index["parts"].items():
        config, arrays = KINDS[part["kind"]](**part["config"]), partial(_arrays, folder / file_name(part["kind"], name))
        saved.parts[name] = SavedPart(config, arrays, from_json(part["fuse"]), part["trained"])
    if index["task_head"]:
        specs, saved.active_head = heads_in({**saved.backbone, "task_head": index["task_head"]}, folder)
        saved.heads = {name: (spec, partial(_arrays, folder / file_name("head", name))) for name, spec in specs.items()}
    return saved


def read_saved(folder: Path, model: Any = None) -> Saved:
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
    base = read_saved(folder).base_name
    if not isinstance(base, str) or not base or (Path(base).is_dir() and is_adapter_folder(Path(base))):
        raise UserError(f"{folder} names no base model. Load that yourself, and call load_adapter(model, folder).")
    return base
