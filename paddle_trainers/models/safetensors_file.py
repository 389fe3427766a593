"""Reads a .safetensors file with next to no memory. Imports no Paddle.

A large tensor comes as a read-only view of the file. Its pages count as the process's memory from when they are read
until `release`, so such a tensor is best read through `strips`.
"""

import json
import math
import mmap
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U64": np.uint64,
    "U32": np.uint32,
    "U16": np.uint16,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
STRIP_BYTES = 8 * 2**20


class SafetensorsFile:
    """Raises ValueError for a file that is damaged or cut short."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as stream:
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            if length > _LONGEST_HEADER:
                raise ValueError("it is not a safetensors file")
            self._entries = json.loads(stream.read(length))
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}
        self.names = sorted(self._entries)
        self._data_start = _LENGTH_BYTES + length
        data_bytes = max((entry["data_offsets"][1] for entry in self._entries.values()), default=0)
        if self._data_start + data_bytes != path.stat().st_size:
            raise ValueError("its size is not what its header says")

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name]["shape"])

    def dtype(self, name: str) -> np.dtype:
        stored = self._entries[name]["dtype"]
        if stored not in _TYPES:
            raise ValueError(f"{name} has the type {stored}, which is not read")
        return np.dtype(_TYPES[stored])

    def read(self, name: str, *, mapped: bool) -> np.ndarray:
        """With `mapped`, a large tensor is a view of the file."""
        shape = self.shape(name)
        dtype = self.dtype(name)
        count = math.prod(shape)
        start, end = (self._data_start + offset for offset in self._entries[name]["data_offsets"])
        if start < self._data_start or end - start != count * dtype.itemsize:
            raise ValueError(f"the place of {name} does not fit its shape")
        with self.path.open("rb") as stream:
            if not mapped or end - start <= STRIP_BYTES:
                return np.fromfile(stream, np.uint8, end - start, offset=start).view(dtype).reshape(shape)
            lead = start % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(stream.fileno(), lead + end - start, access=mmap.ACCESS_READ, offset=start - lead)
        return np.ndarray(shape, dtype, buffer=pages, offset=lead)


def release(array: np.ndarray) -> None:
    """If the array is a view of a file, gives back the pages that were read. It can still be read again."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap):
        owner.madvise(mmap.MADV_DONTNEED)


def strips(array: np.ndarray, multiple: int = 1) -> Iterator[tuple[slice, np.ndarray]]:
    """A few megabytes of rows at a time, with their place. Each but the last has a `multiple` of rows."""
    row_bytes = max(array[:1].nbytes, 1)
    count = max(STRIP_BYTES // (row_bytes * multiple), 1) * multiple
    for start in range(0, len(array), count):
        rows = slice(start, start + count)
        yield rows, array[rows]
        release(array)


def is_stored_transposed(array: np.ndarray) -> bool:
    """Whether this is a matrix whose columns, and not its rows, lie together in memory."""
    return array.ndim == 2 and array.strides[0] < array.strides[1]
