"""Rounds a linear layer's matrix to 8 or 4 bits, a strip at a time. The matrices here are [out, in]."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from paddle_trainers.config.quantization import INT8, NF4, Quantization
from paddle_trainers.framework import paddle
from paddle_trainers.kernels import native
from paddle_trainers.kernels.build import BuildError
from paddle_trainers.kernels.projection import Projection
from paddle_trainers.kernels.quantized import NF4_LEVELS, Int8Projection, NestedScales, NF4Projection
from paddle_trainers.models.safetensors_file import release, strips

_TINY = np.finfo(np.float32).tiny  # stands in for the scale of a block of zeros
_NF4_LEVELS = np.array(NF4_LEVELS, np.float32)


@dataclass
class ScaleCodes:
    """Scales in 8 bits. Scale i is levels[codes[i]] x scales[i // block_size] + offset."""

    codes: np.ndarray
    levels: np.ndarray
    scales: np.ndarray
    block_size: int
    offset: float

    def on_device(self) -> NestedScales:
        codes, levels, scales = map(paddle.to_tensor, (self.codes, self.levels, self.scales))
        return NestedScales(codes, levels, scales, self.block_size, self.offset)


@dataclass
class NF4Matrix:
    """As bitsandbytes stores it."""

    packed: np.ndarray
    scales: np.ndarray | ScaleCodes
    block_size: int
    out_features: int
    in_features: int

    @property
    def shape(self) -> tuple[int, int]:
        """Of the weight that it stands for in the model."""
        return self.in_features, self.out_features

    @property
    def quantization(self) -> Quantization:
        if isinstance(self.scales, ScaleCodes):
            return Quantization(NF4, self.block_size, True, self.scales.block_size)
        return Quantization(NF4, self.block_size)

    def projection(self, dtype: paddle.dtype) -> Projection:
        """On the current device, for activations of this type."""
        scales = self.scales.on_device() if isinstance(self.scales, ScaleCodes) else paddle.to_tensor(self.scales)
        packed = paddle.to_tensor(self.packed)
        release(self.packed)
        shape = (self.out_features, self.in_features)
        return NF4Projection(packed, shape=shape, scales=scales, block_size=self.block_size, activation_dtype=dtype)


def quantized_projection(matrix: np.ndarray, quantization: Quantization, dtype: paddle.dtype) -> Projection:
    if quantization.algorithm != INT8:
        return to_nf4(matrix, quantization).projection(dtype)
    codes, scales = to_int8(matrix)
    return Int8Projection(paddle.to_tensor(codes), scales=paddle.to_tensor(scales), activation_dtype=dtype)


def to_int8(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes, and each row's scale: its largest magnitude / 127."""
    codes = np.empty(matrix.shape, np.int8)
    scales = np.empty(len(matrix), np.float32)
    for rows, strip in strips(matrix):
        values = strip.astype(np.float32)
        scales[rows] = np.maximum(values.max(axis=1), -values.min(axis=1)) / np.float32(127)
        values /= np.maximum(scales[rows, None], _TINY)
        codes[rows] = np.rint(values, out=values)
    return codes, scales


def to_nf4(matrix: np.ndarray, quantization: Quantization) -> NF4Matrix:
    out_features, in_features = matrix.shape
    size = quantization.block_size
    packed = np.empty(math.ceil(matrix.size / 2), np.uint8)
    scales = np.empty(math.ceil(matrix.size / size), np.float32)
    for rows, strip in strips(matrix, size // math.gcd(size, in_features)):  # so that each starts with a block
        start = rows.start * in_features
        values = np.ascontiguousarray(strip, np.float32).ravel()
        _write_nf4(values, size, packed[start // 2 :], scales[start // size :])
    if quantization.double_quant:
        codes = _to_scale_codes(scales, quantization.double_quant_block_size)
        return NF4Matrix(packed, codes, size, out_features, in_features)
    return NF4Matrix(packed, scales, size, out_features, in_features)


def _write_nf4(values: np.ndarray, size: int, packed: np.ndarray, scales: np.ndarray) -> None:
    """Into the start of `packed` and of `scales`. The kernel takes the whole blocks, if it can be built."""
    blocks = len(values) // size if _has_kernel() else 0
    if blocks:
        arrays = [values, _bounds(_NF4_LEVELS), packed, scales]
        native.call("quantize_nf4", blocks, size, *(array.ctypes.data for array in arrays))
    done = blocks * size
    codes, other_scales = _nearest_levels(values[done:], size, _NF4_LEVELS)
    if len(codes) % 2:
        codes = np.append(codes, np.uint8(NF4_LEVELS.index(0)))
    packed[done // 2 :][: len(codes) // 2] = codes[::2] << 4 | codes[1::2]
    scales[blocks:][: len(other_scales)] = other_scales


@cache
def _has_kernel() -> bool:
    try:
        native.functions()
    except BuildError:
        return False
    return True


def _bounds(levels: np.ndarray) -> np.ndarray:
    return (levels[:-1] + levels[1:]) / 2


def _nearest_levels(values: np.ndarray, size: int, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's code, and each block's largest magnitude. The last block may be short."""
    blocks = np.pad(values, (0, -len(values) % size)).reshape(-1, size)
    scales = np.abs(blocks).max(axis=1)
    scaled = blocks * (1 / np.maximum(scales, _TINY))[:, None]
    return np.searchsorted(_bounds(levels), scaled.ravel()[: len(values)]).astype(np.uint8), scales


def _to_scale_codes(scales: np.ndarray, size: int) -> ScaleCodes:
    offset = np.float32(scales.mean(dtype=np.float64))
    levels = _scale_levels()
    codes, outer_scales = _nearest_levels(scales - offset, size, levels)
    return ScaleCodes(codes, levels, outer_scales, size, float(offset))


def _scale_levels() -> np.ndarray:
    """bitsandbytes' 256: 0, 1, and for each i to 6 the middles of 2^i parts of [0.1, 1], times +-10^(i - 6)."""
    decades = [_bounds(np.linspace(0.1, 1, 2**i + 1)) * 10.0 ** (i - 6) for i in range(7)]
    positive = np.concatenate(decades)
    return np.sort(np.concatenate([-positive, positive, [0, 1]])).astype(np.float32)
