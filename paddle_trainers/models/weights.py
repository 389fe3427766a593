"""Reads and writes weight files as arrays. Imports no Paddle."""

import hashlib
import pickle
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from paddle_trainers.errors import UserError, is_out_of_memory
from paddle_trainers.models.safetensors_file import SafetensorsFile, is_stored_transposed, release, strips
from paddle_trainers.storage import read_json_object

NamedArray = tuple[str, np.ndarray]

MODEL_FILES = ("model.safetensors", "model_state.pdparams")
GENERATION_CONFIG_FILE = "generation_config.json"
GGUF_FILE = "model.gguf"
_ARRAY_PARTS = {
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
}


@dataclass(frozen=True)
class StoredWeights:
    """The weight files of a model's folder."""

    folder: Path
    files: list[Path]
    from_torch: bool  # whether transformers wrote them, and not PaddleNLP

    @classmethod
    def find(cls, folder: Path) -> "StoredWeights":
        files = weight_files(folder)
        return cls(folder, files, from_torch=bool(files) and _is_torch_file(files[0]))

    def arrays(self) -> Iterator[NamedArray]:
        return read_weights(self.files, mapped=True)

    def names(self) -> list[str]:
        return [name for path in self.files for name in _names_in(path)]

    def pick(self, *names: str) -> list[np.ndarray]:
        found = dict(read_weights(self.files, names, mapped=True))
        return [found[name] for name in names]


def weight_files(folder: Path, names: tuple[str, ...] = MODEL_FILES) -> list[Path]:
    """The first of `names` that the folder holds, whole or in shards."""
    for name in names:
        if (folder / name).exists():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.exists():
            weight_map = read_json_object(index).get("weight_map", {})
            shard_names = {Path(str(shard)).name for shard in weight_map.values()}
            return [folder / shard_name for shard_name in sorted(shard_names)]
    message = f"{folder} holds no weights: expected {' or '.join(names)}."
    if any(folder.glob("*.bin")):
        message += " PyTorch's .bin files are pickles and are not read; save the model as safetensors."
    raise UserError(message)


def read_weights(
    paths: list[Path], only: Collection[str] | None = None, *, mapped: bool = False
) -> Iterator[NamedArray]:
    """One tensor at a time. Paddle stores bfloat16 as uint16, which is undone here.

    With `mapped`, a large tensor is a read-only view of its file, which `assign` copies without holding it whole.
    """
    for path in paths:
        arrays = _read_safetensors(path, only, mapped) if path.suffix == ".safetensors" else _read_pdparams(path)
        for name, array in arrays:
            if only is None or name in only:
                yield name, array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def write_weights(path: Path, arrays: Mapping[str, np.ndarray], layout: str = "np") -> None:
    """`layout` is `np` for Paddle's names and shapes, and `pt` for PyTorch's."""
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    try:
        save_file(contiguous, str(path), metadata={"format": layout})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private


def sample_digest(array: np.ndarray) -> bytes:
    """Tells one tensor from another by about a thousand of its values, which is instant at any size."""
    stride = array.size // 1021 + 1
    digest = hashlib.sha256()
    span = stride * 32
    for start in range(0, array.size, span):
        digest.update(array.flat[start : start + span : stride].astype(np.float32).tobytes())
        release(array)
    return digest.digest()


def same_values(first: np.ndarray, second: np.ndarray) -> bool:
    """As `np.array_equal`, for matrices that may be views of a file."""
    if is_stored_transposed(first):
        return same_values(first.T, second.T)
    if first.shape != second.shape:
        return False
    for rows, strip in strips(first):
        if not np.array_equal(strip, second[rows]):
            return False
        release(second)
    return True


class _ArraysOnly(pickle.Unpickler):
    """A .pdparams file is a pickle. This reader builds dictionaries and arrays from one, and can run nothing else."""

    def find_class(self, module: str, name: str) -> object:
        module = module.replace("numpy._core", "numpy.core")
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only arrays are read")
        return super().find_class(module, name)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, KeyError, pickle.UnpicklingError, TypeError, AttributeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"Cannot read the weights in {path}: {error}. Fetch or copy the file again.") from error


def _names_in(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return [name for name, _ in _read_pdparams(path)]
    with _reading(path):
        return SafetensorsFile(path).names


def _read_safetensors(path: Path, only: Collection[str] | None, mapped: bool) -> Iterator[NamedArray]:
    with _reading(path):
        file = SafetensorsFile(path)
        for name in file.names:
            if only is None or name in only:
                yield name, file.read(name, mapped=mapped)


def _read_pdparams(path: Path) -> Iterator[NamedArray]:
    with _reading(path):
        with path.open("rb") as stream:
            content = _ArraysOnly(stream).load()
        for name in list(content):
            value = content.pop(name)
            if isinstance(value, tuple):  # Paddle's name for the weight, and the array
                value = value[1]
            if isinstance(value, np.ndarray):
                yield name, value


def _is_torch_file(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return False
    with _reading(path):
        file = SafetensorsFile(path)
    return file.metadata.get("format") == "pt" or any(name.startswith("model.") for name in file.names)
