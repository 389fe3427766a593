"""Frozen weights in 8 and in 4 bits, as the `linear` op takes them. Both are stored as [out, in]."""

import ctypes
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from paddle_trainers.framework import paddle
from paddle_trainers.kernels.native import Format, Matrix, address, element_count, stored_matrix
from paddle_trainers.kernels.projection import Projection

Tensor: TypeAlias = paddle.Tensor

# What each 4-bit code stands for, as bitsandbytes has it.
NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
_LEVELS = (ctypes.c_float * len(NF4_LEVELS))(*NF4_LEVELS)


@dataclass(slots=True, eq=False, kw_only=True)
class Int8Projection(Projection):
    """`weight` is int8 [out, in], and each of its rows is multiplied by one of the float32 `scales`."""

    scales: Tensor
    transposed: bool = True
    activation_dtype: paddle.dtype = paddle.float32

    @property
    def dtype(self) -> paddle.dtype:
        return self.activation_dtype

    def dense_weight(self) -> Tensor:
        return (self.weight.astype("float32") * self.scales.unsqueeze(1)).astype(self.dtype).T

    def cpu_matrix(self) -> Matrix:
        rows, columns = self.weight.shape
        codes = address(self.weight, rows, columns, dtype=paddle.int8)
        matrix = stored_matrix(Format.INT8, rows, columns, codes, transposed=True)
        matrix.scales = address(self.scales, rows)
        return matrix


class NestedScales(NamedTuple):
    """Double quantization: block i has the scale levels[codes[i]] x scales[i // block_size] + offset."""

    codes: Tensor  # uint8 [blocks]
    levels: Tensor  # float32 [256]
    scales: Tensor  # float32
    block_size: int
    offset: float

    def expanded(self) -> Tensor:
        levels = paddle.gather(self.levels, self.codes.astype("int32"))
        return _scaled_by_blocks(levels, self.scales, self.block_size) + self.offset


@dataclass(slots=True, eq=False, kw_only=True)
class NF4Projection(Projection):
    """bitsandbytes' layout: the values of [out, in] in one run, cut into blocks that each have a float32 scale.

    `weight` is uint8 of any shape, with two codes in a byte and the first in its high half.
    """

    shape: tuple[int, int]  # out, in
    scales: Tensor | NestedScales
    block_size: int = 64
    transposed: bool = True
    activation_dtype: paddle.dtype = paddle.float32

    @property
    def in_features(self) -> int:
        return self.shape[1]

    @property
    def out_features(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> paddle.dtype:
        return self.activation_dtype

    def dense_weight(self) -> Tensor:
        levels_of_byte = paddle.to_tensor([(high, low) for high in NF4_LEVELS for low in NF4_LEVELS], "float32")
        levels = paddle.gather(levels_of_byte, self.weight.flatten().astype("int32")).flatten()
        scales = self.scales.expanded() if isinstance(self.scales, NestedScales) else self.scales
        values = _scaled_by_blocks(levels[: self.out_features * self.in_features], scales, self.block_size)
        return values.reshape(self.shape).astype(self.dtype).T

    def cpu_matrix(self) -> Matrix:
        rows, columns = self.shape
        if element_count(self.weight) != math.ceil(rows * columns / 2):
            raise ValueError(f"{self.weight.size} bytes are not the codes of {rows} x {columns} weights.")
        codes = address(self.weight, *self.weight.shape, dtype=paddle.uint8)
        matrix = stored_matrix(Format.NF4, rows, columns, codes, transposed=True)
        matrix.levels = ctypes.addressof(_LEVELS)
        matrix.block_bits = _bits_of(self.block_size, least=32)
        blocks = math.ceil(rows * columns / self.block_size)
        scales = self.scales
        if not isinstance(scales, NestedScales):
            matrix.scales = address(scales, blocks)
            return matrix
        matrix.scales = address(scales.scales, math.ceil(blocks / scales.block_size))
        matrix.scale_codes = address(scales.codes, blocks, dtype=paddle.uint8)
        matrix.scale_levels = address(scales.levels, 256)
        matrix.nested_bits = _bits_of(scales.block_size, least=1)
        matrix.offset = scales.offset
        return matrix


def _bits_of(block_size: int, least: int) -> int:
    if block_size < least or block_size.bit_count() != 1:
        raise ValueError(f"The kernel takes blocks whose size is a power of two from {least} on, not {block_size}.")
    return block_size.bit_length() - 1


def _scaled_by_blocks(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    """The last block may be short."""
    count = values.shape[0]
    missing = -count % block_size
    if missing:
        values = paddle.concat([values, paddle.zeros([missing], values.dtype)])
    return (values.reshape([-1, block_size]) * scales.unsqueeze(1)).flatten()[:count]
