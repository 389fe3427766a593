"""Calls into the compiled library. `address` is the only way from a tensor to a pointer, and checks it first."""

import ctypes
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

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
_WIDEST_VECTOR = 16  # floats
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
        raise BuildError(f"{error}; delete that file to have it built again") from error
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
    if tensor.dtype != dtype or not tensor.place.is_cpu_place():
        raise TypeError(f"The kernel takes {dtype} on the CPU, not {tensor.dtype} on {tensor.place}.")
    if tuple(tensor.shape) != shape or not tensor.is_contiguous():
        raise ValueError(f"The kernel takes a contiguous tensor of shape {shape}, and got {tuple(tensor.shape)}.")
    pointer = tensor.data_ptr()
    if not pointer:
        raise ValueError(f"The kernel got a tensor of shape {shape} that holds no data.")
    for listener in listeners:
        listener.note_use(tensor)
    return pointer


def gradient_buffer(parameter: paddle.Tensor) -> paddle.Tensor:
    """`parameter.grad`, for a kernel to add to. It starts as zeros."""
    if not parameter.is_leaf:
        raise ValueError("A kernel's weight must be a parameter itself, not something computed from one.")
    gradient = parameter.grad
    if gradient is not None:
        return gradient
    parameter.grad = paddle.zeros_like(parameter)
    return parameter.grad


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


class Matrix(NamedTuple):
    """A checked float32 matrix, or a view of one, as `multiply` reads or writes it. Start with `matrix`."""

    owner: paddle.Tensor
    pointer: int
    rows: int
    columns: int
    stride: int
    transposed: bool

    def transpose(self) -> "Matrix":
        owner, pointer, rows, columns, stride, transposed = self
        return Matrix(owner, pointer, columns, rows, stride, not transposed)

    def column_range(self, start: int, count: int) -> "Matrix":
        """A view of `count` columns, from `start` on."""
        owner, pointer, rows, columns, stride, transposed = self
        if transposed or not 0 <= start < start + count <= columns:
            raise ValueError(f"Cannot take {count} columns from {start} on, of this matrix of {columns}.")
        return Matrix(owner, pointer + FLOAT_BYTES * start, rows, count, stride, False)


def matrix(tensor: paddle.Tensor, transposed: bool = False) -> Matrix:
    """A vector counts as one row."""
    shape = tensor.shape
    rows, columns = shape if len(shape) == 2 else (1, *shape)
    pointer = address(tensor, *shape)
    if transposed:
        return Matrix(tensor, pointer, columns, rows, columns, True)
    return Matrix(tensor, pointer, rows, columns, columns, False)


def new_matrix(rows: int, columns: int) -> Matrix:
    if rows < 1 or columns < 1:
        raise ValueError(f"The kernel takes no matrix of {rows} rows and {columns} columns.")
    tensor = empty(rows, columns)
    return Matrix(tensor, tensor.data_ptr(), rows, columns, columns, False)


def transposed_copy(source: Matrix) -> Matrix:
    """The same values as `source.transpose()`. As the left factor of several products, it spares each its own copy."""
    if source.transposed:
        return source.transpose()
    padded_rows = math.ceil(source.rows / _WIDEST_VECTOR) * _WIDEST_VECTOR
    copy = new_matrix(source.columns, padded_rows)
    call("transpose", source.rows, source.columns, source.pointer, source.stride, copy.pointer, copy.stride)
    return copy.column_range(0, source.rows)


def multiply(a: Matrix, b: Matrix, out: Matrix, *, add: bool = False, scale: float = 1.0) -> None:
    """out = scale a b, or out += that."""
    m = a.rows
    k = a.columns
    n = b.columns
    if (b.rows, out.rows, out.columns, out.transposed) != (k, m, n, False):
        raise ValueError(f"Cannot multiply [{m}, {k}] by [{b.rows}, {n}] into [{out.rows}, {out.columns}].")
    call(
        "matmul",
        m,
        n,
        k,
        a.pointer,
        a.stride,
        a.transposed,
        b.pointer,
        b.stride,
        b.transposed,
        out.pointer,
        out.stride,
        scale,
        add,
        flops=2 * m * n * k,
    )


def c_array(values: Sequence[float], c_type: type[INTEGER | POINTER | DOUBLE]) -> ctypes.Array:
    array_type: type[ctypes.Array] = c_type * len(values)
    return array_type(*values)
