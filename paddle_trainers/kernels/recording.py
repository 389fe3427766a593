"""Notes the native calls of one pass without gradients, so that later passes are one native call in all.

A pass can be replayed if it consists of kernels alone, each with the number of rows as its first argument. Then the
same calls also serve fewer rows.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from paddle_trainers.framework import paddle
from paddle_trainers.kernels import native

Tensor: TypeAlias = paddle.Tensor

_WORDS = 32
_DOUBLES = 8
_CALL = np.dtype([("kernel", np.int64), ("words", np.int64, _WORDS), ("doubles", np.float64, _DOUBLES)])
_CACHE_LINE = 64
_MACHINES = ("x86_64", "aarch64", "arm64")  # whose calling convention replay.cc relies on
_COUNT_OPERATIONS = "FLAGS_low_precision_op_list"


class NotReplayable(Exception):
    """The pass cannot be replayed; the message says why."""


@contextmanager
def _paddle_operations() -> Iterator[set[str]]:
    """A set that, at the end, has the names of Paddle's own operations that ran meanwhile."""
    names: set[str] = set()
    flags = paddle.get_flags(_COUNT_OPERATIONS)
    counts_before = paddle.base.core.get_low_precision_op_list()
    paddle.set_flags({_COUNT_OPERATIONS: 3})
    try:
        yield names
    finally:
        paddle.set_flags(flags)
    counts = paddle.base.core.get_low_precision_op_list()
    names.update(name for name, count in counts.items() if count != counts_before.get(name))


def _bytes_of(tensor: Tensor) -> int:
    return int(tensor.size) * tensor.element_size()


class Recording:
    """Runs `run(*inputs)` once, which gives `result`. The inputs and the result are dense matrices with as many rows.

    A replay finds any other tensor, such as a weight or a cache, in the same place. So it does `arrays`, which are the
    only NumPy arrays that the kernels may be given.
    """

    def __init__(self, run: Callable[..., Tensor], inputs: Sequence[Tensor], arrays: Sequence[np.ndarray] = ()) -> None:
        self._inputs = inputs
        self._arrays = arrays
        self._calls: list[tuple[str, tuple[native.Argument, ...]]] = []
        self._temporaries: dict[int, int] = {}  # from an address to the most bytes that were allocated there
        self._lasting: list[Tensor] = []
        for tensor in inputs:
            self.note_allocation(tensor)
        native.listeners.append(self)
        try:
            with _paddle_operations() as self._operations:
                self.result = run(*inputs)
        finally:
            native.listeners.remove(self)

    def note_call(self, name: str, arguments: tuple[native.Argument, ...]) -> None:
        self._calls.append((name, arguments))

    def note_allocation(self, tensor: Tensor) -> None:
        start = tensor.data_ptr()
        self._temporaries[start] = max(_bytes_of(tensor), self._temporaries.get(start, 0))

    def note_use(self, tensor: Tensor) -> None:
        if tensor.data_ptr() not in self._temporaries:
            self._lasting.append(tensor)

    def replay(self) -> "Replay":
        """Raises NotReplayable."""
        if platform.machine() not in _MACHINES:
            raise NotReplayable(f"the processor is a {platform.machine()}")
        plain = sorted(self._operations - {"empty"})
        if plain or not self._calls:
            raise NotReplayable(f"it has plain Paddle operations: {', '.join(plain)}")
        arena = _Arena(self._temporaries)
        calls = np.zeros(len(self._calls), _CALL)
        is_pointer = np.zeros(calls["words"].shape, bool)
        for call, pointers, (name, arguments) in zip(calls, is_pointer, self._calls, strict=True):
            if arguments[0] != self.result.shape[0]:
                raise NotReplayable(f"{name} does not take the number of rows first")
            if name == "dropout":
                raise NotReplayable("it has dropout")
            _encode(name, arguments, call, pointers, arena)
        addresses = calls["words"][is_pointer]
        moved = arena.moved(addresses)
        lasting = {0, *(tensor.data_ptr() for tensor in self._lasting), *(array.ctypes.data for array in self._arrays)}
        if not lasting.issuperset(addresses[moved == addresses].tolist()):
            raise NotReplayable("a kernel is given memory that may not last")
        calls["words"][is_pointer] = moved
        *inputs, result = arena.moved(np.array([tensor.data_ptr() for tensor in [*self._inputs, self.result]])).tolist()
        return Replay(calls, list(zip(inputs, self._inputs, strict=True)), (result, self.result), (arena, self))


class _Arena:
    """Memory that stands in for a pass's temporary tensors. Those that took turns at an address do so here too."""

    def __init__(self, temporaries: dict[int, int]) -> None:
        runs: list[list[int]] = []
        for start, size in sorted(temporaries.items()):
            if runs and start < runs[-1][1]:
                runs[-1][1] = max(runs[-1][1], start + size)
            else:
                runs.append([start, start + size])
        self._starts, self._ends = np.array(runs).T
        sizes = (self._ends - self._starts) // _CACHE_LINE * _CACHE_LINE + 2 * _CACHE_LINE
        self._memory = np.zeros(sizes.sum() + _CACHE_LINE, np.uint8)
        first_line = -(-self._memory.ctypes.data // _CACHE_LINE) * _CACHE_LINE
        self._new_starts = first_line + sizes.cumsum() - sizes + self._starts % _CACHE_LINE

    def moved(self, addresses: np.ndarray) -> np.ndarray:
        """The addresses, with those of temporary tensors replaced."""
        run = np.searchsorted(self._starts, addresses, side="right") - 1
        is_temporary = (run >= 0) & (addresses < self._ends[run])
        return np.where(is_temporary, addresses - self._starts[run] + self._new_starts[run], addresses)


def _encode(
    name: str, arguments: tuple[native.Argument, ...], call: np.void, is_pointer: np.ndarray, arena: _Arena
) -> None:
    """Fills in `call`, and marks which of its words are plain addresses."""
    kernel = native.functions()[name]
    words: list[float] = []
    doubles = []
    for argument, c_type in zip(arguments, kernel.argtypes, strict=True):  # type: ignore[attr-defined]
        if c_type is native.DOUBLE:
            doubles.append(argument)
            continue
        is_pointer[len(words)] = c_type is native.POINTER and not isinstance(argument, ctypes.Array)
        if isinstance(argument, ctypes.Array):
            inner = np.frombuffer(bytes(argument), np.int64, ctypes.sizeof(argument) // 8)
            if (arena.moved(inner) != inner).any():
                raise NotReplayable(f"{name} takes a temporary tensor's address within an array")
            argument = ctypes.addressof(argument)
        words.append(argument or 0)
    call["kernel"] = ctypes.c_void_p.from_buffer(kernel).value or 0  # type: ignore[arg-type]
    call["words"][: len(words)] = words
    call["doubles"][: len(doubles)] = doubles


class Replay:
    """A recorded pass. Each input and the result come as an address in the arena, and the tensor that was there."""

    def __init__(
        self, calls: np.ndarray, inputs: list[tuple[int, Tensor]], result: tuple[int, Tensor], owners: object
    ) -> None:
        self._calls = calls
        self._inputs = inputs
        self._result_address, self._recorded_result = result
        self._owners = owners  # of the memory that the calls point at
        self.most_rows = self._recorded_result.shape[0]

    def __call__(self, *inputs: Tensor) -> Tensor:
        rows = inputs[0].shape[0]
        if not 0 < rows <= self.most_rows:
            raise ValueError(f"A pass that was recorded on {self.most_rows} rows cannot take {rows}.")
        for tensor, (target, recorded) in zip(inputs, self._inputs, strict=True):
            source = native.address(tensor, rows, recorded.shape[1], dtype=recorded.dtype)
            ctypes.memmove(target, source, _bytes_of(tensor))
        native.call("replay", rows, self._calls.ctypes.data, len(self._calls))
        result = native.empty(rows, self._recorded_result.shape[1], dtype=self._recorded_result.dtype)
        ctypes.memmove(result.data_ptr(), self._result_address, _bytes_of(result))
        return result
