"""Moves arrays into and out of a model's parameters."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.weights import NamedArray

_NUMPY_TYPES = {paddle.float32: np.float32, paddle.float16: np.float16, paddle.bfloat16: ml_dtypes.bfloat16}


def to_array(tensor: paddle.Tensor) -> np.ndarray:
    """The tensor's values. On a CPU this shares its memory, so use it before the tensor changes."""
    if tensor.place.is_cpu_place() and tensor.dtype == paddle.float32 and tensor.is_contiguous():
        return np.asarray(tensor.get_tensor()).reshape(tensor.shape)
    array = tensor.numpy()
    return array.view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else array


def assign(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """Copies `array` in, in the tensor's own precision. The tensor may not have been given memory yet."""
    array = np.require(array, _NUMPY_TYPES.get(tensor.dtype, array.dtype), "C")
    if tensor.dtype == paddle.bfloat16:
        array = array.view(np.uint16)
    on_host = tensor._is_initialized() and tensor.place.is_cpu_place()
    place = paddle.CPUPlace() if on_host else paddle.framework._current_expected_place()
    tensor.get_tensor().set(array, place)


def all_weights(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """The model's stored tensors by path, whatever its class has made of `state_dict`."""
    return paddle.nn.Layer.state_dict(model)


def unique_weights(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """The model's stored tensors by path. A tied one appears once, under its first path."""
    first_paths: dict[int, tuple[str, paddle.Tensor]] = {}
    for name, tensor in all_weights(model).items():
        first_paths.setdefault(id(tensor), (name, tensor))
    return dict(first_paths.values())


def fill(
    targets: Mapping[str, paddle.Tensor], arrays: Iterable[NamedArray], source: Path, optional: Collection[str] = ()
) -> list[str]:
    """Sets the targets from `arrays`, and returns the names of the arrays that had no target.

    Raises UserError for a wrong shape, and for a target that is not `optional` and got no array.
    """
    filled = set()
    unused = []
    for name, array in arrays:
        if name not in targets:
            unused.append(name)
            continue
        if list(array.shape) != list(targets[name].shape):
            raise UserError(
                f"{source}: {name} has shape {list(array.shape)}, but the model needs {list(targets[name].shape)}. "
                "Use weights and a config that belong together."
            )
        assign(targets[name], array)
        filled.add(name)
    missing = [name for name in targets if name not in filled and name not in optional]
    if missing:
        raise UserError(
            f"{source} lacks {len(missing)} of the model's weights, such as {', '.join(missing[:3])}. "
            "Fetch the files again, or use weights and a config that belong together."
        )
    return unused
