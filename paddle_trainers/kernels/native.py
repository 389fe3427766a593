"""Calls into the compiled library. `address` is the only way from a tensor to a pointer, and checks it first."""

import ctypes
import math
import re
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.build import BuildError, build_library

Argument: TypeAlias = float | ctypes.Array | None


class Listener(Protocol):
    """Is told all that passes through this module, as a `Recording` is."""

    def note_call(self, name: str, arguments: tuple[Argument, ...]) -> None: ...

    def note_allocation(self, tensor: paddle.Tensor) -> None: ...

    def note_use(self, tensor: paddle.Tensor) -> None: ...


listeners: list[Listener] = []
# Each is called with a kernel's name and its matrix-product FLOPs, since these calls bypass Paddle's dispatcher.
observers: list[Callable[[str, int], None]] = []

INTEGER = ctypes.c_int64
POINTER = ctypes.c_void_p
DOUBLE = ctypes.c_double
FLOAT_BYTES = 4

_EXPORTED = re.compile(r"^EXPORT void (\w+)\(([^)]*)\)", re.MULTILINE)
_in_profiler_mode = paddle.profiler.utils.in_profiler_mode
_CPU = paddle.CPUPlace()
_threads = 1


def _signatures() -> Iterator[tuple[str, list[type]]]:
    """As the C++ declares them. An argument is a pointer, a double or an Index."""
    for source in Path(__file__).parent.glob("*.cc"):
        for name, arguments in _EXPORTED.findall(source.read_text("utf-8")):
            yield name, [_c_type(argument) for argument in arguments.split(",")]


def _c_type(declaration: str) -> type:
    if "*" in declaration:
        return POINTER
    return {"double": DOUBLE, "Index": INTEGER}[declaration.split()[0]]


@cache
def functions() -> dict[str, Callable[..., None]]:
    """Builds and loads the library, or raises BuildError."""
    path = build_library()
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"{error}; set PADDLE_TRAINERS_CACHE to a folder from which programs may run") from error
    found = {}
    for name, argument_types in _signatures():
        function = getattr(library, name)
        function.argtypes = argument_types
        function.restype = None
        found[name] = function
    found["set_threads"](_threads)
    return found


def set_threads(count: int) -> None:
    global _threads
    _threads = count
    is_loaded = functions.cache_info().currsize > 0
    if is_loaded:
        functions()["set_threads"](count)


def call(name: str, *arguments: Argument, flops: int = 0) -> None:
    for observer in observers:
        observer(name, flops)
    for listener in listeners:
        listener.note_call(name, arguments)
    if _in_profiler_mode():
        with paddle.profiler.RecordEvent(name):
            functions()[name](*arguments)
    else:
        functions()[name](*arguments)


def empty(*shape: int, dtype: paddle.dtype = paddle.float32) -> paddle.Tensor:
    """Quicker than `paddle.empty`, which checks its arguments in Python."""
    tensor = paddle._C_ops.empty(shape, dtype, _CPU)
    for listener in listeners:
        listener.note_allocation(tensor)
    return tensor


def address(tensor: paddle.Tensor, *shape: int, dtype: paddle.dtype = paddle.float32) -> int:
    """Where the tensor's data starts, once it is known to be dense, on the CPU, and of this type and shape."""
    has_type = tensor.dtype is dtype or tensor.dtype == dtype  # the first is several times quicker
    if not has_type or not tensor.place.is_cpu_place():
        raise TypeError(f"The kernel takes {dtype} on the CPU, not {tensor.dtype} on {tensor.place}.")
    if tuple(tensor.shape) != shape or not tensor.is_contiguous():
        raise ValueError(f"The kernel takes a contiguous tensor of shape {shape}, and got {tuple(tensor.shape)}.")
    pointer = tensor.data_ptr()
    if not pointer:
        raise ValueError(f"The kernel got a tensor of shape {shape} that holds no data.")
    for listener in listeners:
        listener.note_use(tensor)
    return pointer


def element_count(tensor: paddle.Tensor) -> int:
    """`tensor.size` goes through NumPy, and takes as long as a small kernel."""
    return math.prod(tensor.shape)


def gradient_buffer(parameter: paddle.Tensor) -> paddle.Tensor:
    """`parameter.grad`, for a kernel to add to. It starts as zeros."""
    if not parameter.is_leaf:
        raise ValueError("A kernel's weight must be a parameter itself, not something computed from one.")
    gradient = parameter.grad
    if gradient is not None:
        return gradient
    parameter.grad = paddle.zeros_like(parameter)
    return parameter.grad


def gradient_address(parameter: paddle.Tensor | None) -> int | None:
    """Of `gradient_buffer`, if there is a parameter and it is trained."""
    if parameter is None or parameter.stop_gradient:
        return None
    return address(gradient_buffer(parameter), *parameter.shape)


def checked_indices(values: np.ndarray, count: int, bound: int) -> np.ndarray:
    """`values` as dense int64, once it is known to be `count` numbers in [0, bound)."""
    if values.shape != (count,) or values.dtype.kind != "i":
        raise ValueError(f"The kernel takes {count} integers, and got {values.dtype} of shape {values.shape}.")
    if values.min() < 0 or values.max() >= bound:
        raise ValueError(f"The kernel takes indices in [0, {bound}), and got {values.min()} to {values.max()}.")
    return np.ascontiguousarray(values, dtype=np.int64)


def checked_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate must be in [0, 1), not {rate}.")
    return rate


class Format(IntEnum):
    """As in matrix.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2
    NF4 = 3


class Matrix(ctypes.Structure):
    """A stored weight, with the same fields as Matrix in matrix.h."""

    _fields_ = [
        ("format", INTEGER),
        ("rows", INTEGER),
        ("columns", INTEGER),
        ("stride", INTEGER),
        ("transposed", INTEGER),
        ("data", POINTER),
        ("scales", POINTER),
        ("levels", POINTER),
        ("block_bits", INTEGER),
        ("scale_codes", POINTER),
        ("scale_levels", POINTER),
        ("nested_bits", INTEGER),
        ("offset", DOUBLE),
        ("factor", DOUBLE),
        ("trained", INTEGER),
    ]


def stored_matrix(stored_as: Format, rows: int, columns: int, data: int, transposed: bool) -> Matrix:
    return Matrix(stored_as, rows, columns, columns, transposed, data, factor=1.0)


def dense_matrix(tensor: paddle.Tensor, transposed: bool = False) -> Matrix:
    """Of float32 or bfloat16."""
    rows, columns = tensor.shape
    if tensor.dtype == paddle.bfloat16:
        data = address(tensor, rows, columns, dtype=paddle.bfloat16)
        return stored_matrix(Format.BFLOAT16, rows, columns, data, transposed)
    matrix = stored_matrix(Format.FLOAT32, rows, columns, address(tensor, rows, columns), transposed)
    matrix.trained = not tensor.stop_gradient
    return matrix


def c_array(values: Sequence[float], c_type: type[INTEGER | POINTER | DOUBLE]) -> ctypes.Array:
    array_type: type[ctypes.Array] = c_type * len(values)
    return array_type(*values)
