"""Reads and writes weight files as arrays. Imports no Paddle."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object

MODEL_FILES = ("model.safetensors", "model_state.pdparams")
_ARRAY_PARTS = {
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
}


class _ArraysOnly(pickle.Unpickler):
    """A .pdparams file is a pickle. This reader builds dictionaries and arrays from one, and can run nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy._core", "numpy.core")
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only arrays are read")
        return super().find_class(module, name)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, SafetensorError, pickle.UnpicklingError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot read the weights in {path}: {error}. Fetch or copy the file again.") from error


def _read_file(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    with _reading(path):
        if path.suffix == ".safetensors":
            with safe_open(str(path), framework="np") as file:
                for name in file.keys():  # noqa: SIM118
                    yield name, file.get_tensor(name)
            return
        with path.open("rb") as stream:
            content = _ArraysOnly(stream).load()
        for name in list(content):
            value = content.pop(name)
            value = value[1] if isinstance(value, tuple) else value  # (Paddle's name for it, the array)
            if isinstance(value, np.ndarray):
                yield name, value


def weight_files(folder: Path, names: tuple[str, ...] = MODEL_FILES) -> list[Path]:
    """The first of `names` that the folder holds, whole or in shards."""
    for name in names:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = read_json_object(index).get("weight_map", {}).values()
            return [folder / shard for shard in sorted({Path(str(shard)).name for shard in shards})]
    hint = " PyTorch's .bin files are pickles and are not read; save the model as safetensors."
    raise UserError(
        f"{folder} holds no weights: expected {' or '.join(names)}.{hint if any(folder.glob('*.bin')) else ''}"
    )


def read_weights(paths: list[Path]) -> Iterator[tuple[str, np.ndarray]]:
    """One tensor at a time. Paddle stores bfloat16 as uint16, which is undone here."""
    for path in paths:
        for name, array in _read_file(path):
            yield name, array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def write_weights(path: Path, arrays: Mapping[str, np.ndarray], layout: str = "np") -> None:
    """`layout` is `np` for Paddle's names and shapes, and `pt` for PyTorch's."""
    try:
        dense = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        save_file(dense, str(path), metadata={"format": layout})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private


def sample_digest(array: np.ndarray) -> bytes:
    """Tells one tensor from another by about a thousand of its values, which is instant at any size."""
    sample = array.flat[:: array.size // 1021 + 1].astype(np.float32)
    return hashlib.sha256(sample.tobytes()).digest()


def is_torch_layout(paths: list[Path]) -> bool:
    """Whether transformers wrote these files, and not PaddleNLP."""
    if paths[0].suffix != ".safetensors":
        return False
    with _reading(paths[0]), safe_open(str(paths[0]), framework="np") as file:
        names = file.keys()
        return (file.metadata() or {}).get("format") == "pt" or any(name.startswith("model.") for name in names)
