"""Moves arrays into and out of a model's parameters."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

import ml_dtypes
import numpy as np

from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.safetensors_file import is_stored_transposed, strips

_NUMPY_TYPES = {paddle.float32: np.float32, paddle.float16: np.float16, paddle.bfloat16: ml_dtypes.bfloat16}
_TRANSPOSED_ROWS = 32


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


Stored = TypeVar("Stored", bound=_Shaped)


class _HostMemory:
    """Shows NumPy a dense tensor's bytes, and keeps them alive for as long as an array uses them."""

    def __init__(self, tensor: paddle.Tensor) -> None:
        self.owner = tensor.detach()
        size = math.prod(tensor.shape) * tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (tensor.data_ptr(), False),
        }


def host_view(tensor: paddle.Tensor) -> np.ndarray:
    """The memory of a dense floating-point tensor on the CPU. Writing to the array changes the tensor."""
    if not (tensor.place.is_cpu_place() and tensor.is_contiguous()):
        raise ValueError("Only a contiguous tensor on the CPU can be viewed.")
    return np.asarray(_HostMemory(tensor)).view(_NUMPY_TYPES[tensor.dtype]).reshape(tensor.shape)


def to_array(tensor: paddle.Tensor) -> np.ndarray:
    """A copy of the tensor's values."""
    array = tensor.numpy()
    return array.view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else array


def _has_host_view(tensor: paddle.Tensor) -> bool:
    is_dense = tensor.is_contiguous() and 0 not in tensor.shape
    return is_dense and tensor.place.is_cpu_place() and tensor.dtype in _NUMPY_TYPES


def peek(tensor: paddle.Tensor) -> np.ndarray:
    """The tensor's values, to be read before it changes. On a CPU this makes no copy."""
    array = host_view(tensor) if _has_host_view(tensor) else to_array(tensor)
    array.flags.writeable = False
    return array


@contextmanager
def editing(tensor: paddle.Tensor) -> Iterator[np.ndarray]:
    """What the block writes into the array changes the tensor."""
    if _has_host_view(tensor):
        yield host_view(tensor)
        return
    array = to_array(tensor)
    yield array
    assign(tensor, array)


def assign(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """Copies `array` in, in the tensor's own precision. The tensor may not have been given memory yet.

    On a CPU a matrix is converted and transposed a strip at a time, straight into the tensor's memory.
    """
    on_host = tensor._is_initialized() and tensor.place.is_cpu_place()
    place = paddle.CPUPlace() if on_host else paddle.framework._current_expected_place()
    is_matrix = array.ndim == 2 and array.size > 0 and tensor.dtype in _NUMPY_TYPES
    if is_matrix and isinstance(place, paddle.CPUPlace):
        if not (on_host and tensor.is_contiguous() and tuple(tensor.shape) == array.shape):
            allocate(tensor, array.shape, tensor.dtype)
        _copy_matrix(array, host_view(tensor))
    elif is_matrix and is_stored_transposed(array):  # the device transposes it
        transposed = paddle.to_tensor(_for_paddle(array.T, tensor.dtype), place=place).t().contiguous()
        tensor.get_tensor()._copy_from(transposed.get_tensor(), place)
    else:
        tensor.get_tensor().set(_for_paddle(array, tensor.dtype), place)


def _for_paddle(array: np.ndarray, dtype: paddle.dtype) -> np.ndarray:
    array = np.require(array, _NUMPY_TYPES.get(dtype, array.dtype), "C")
    return array.view(np.uint16) if dtype == paddle.bfloat16 else array


def allocate(tensor: paddle.Tensor, shape: Sequence[int], dtype: paddle.dtype) -> None:
    """Gives the tensor new memory on the CPU, with no values in it yet."""
    memory = paddle._C_ops.empty(shape, dtype, paddle.CPUPlace())  # `get_tensor` does not keep it alive
    tensor.get_tensor()._share_data_with(memory.get_tensor())


def _copy_matrix(source: np.ndarray, target: np.ndarray) -> None:
    if not is_stored_transposed(source):
        for rows, strip in strips(source):
            target[rows] = strip
        return
    # NumPy transposes quickly only what stays in the cache, and only types of its own.
    bits = np.dtype(f"u{target.itemsize}")
    for columns, strip in strips(source.T, _TRANSPOSED_ROWS):
        target_columns = target.view(bits)[:, columns]
        for start in range(0, len(strip), _TRANSPOSED_ROWS):
            few = slice(start, start + _TRANSPOSED_ROWS)
            target_columns[:, few] = strip[few].astype(target.dtype).view(bits).T


def all_weights(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """The model's stored tensors by path, whatever its class has made of `state_dict`."""
    return paddle.nn.Layer.state_dict(model)


def unique_weights(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """The model's stored tensors by path. A tied one appears once, under its first path."""
    first_paths: dict[int, tuple[str, paddle.Tensor]] = {}
    for name, tensor in all_weights(model).items():
        first_paths.setdefault(id(tensor), (name, tensor))
    return dict(first_paths.values())


def weight_count(weights: Iterable[paddle.Tensor]) -> int:
    """A tied weight counts once. They need not have memory."""
    return sum({id(weight): math.prod(weight.shape) for weight in weights}.values())


def fill(
    targets: Mapping[str, paddle.Tensor],
    arrays: Iterable[tuple[str, np.ndarray]],
    source: Path,
    optional: Collection[str] = (),
) -> list[str]:
    """`fill_with` plain arrays."""
    return fill_with(assign, targets, arrays, source, optional)


def fill_with(
    put: Callable[[paddle.Tensor, Stored], None],
    targets: Mapping[str, paddle.Tensor],
    arrays: Iterable[tuple[str, Stored]],
    source: Path,
    optional: Collection[str] = (),
) -> list[str]:
    """Gives `put` each target and its array, and returns the names of the arrays that had no target.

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
        put(targets[name], array)
        filled.add(name)
    missing = [name for name in targets if name not in filled and name not in optional]
    if missing:
        raise UserError(
            f"{source} lacks {len(missing)} of the model's weights, such as {', '.join(missing[:3])}. "
            "Fetch the files again, or use weights and a config that belong together."
        )
    return unused
