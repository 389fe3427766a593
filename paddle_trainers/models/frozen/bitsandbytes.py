"""Reads the NF4 matrices of a folder that transformers saved with bitsandbytes.

A matrix X.weight is several tensors there: the codes under that name, and the rest under X.weight.absmax and the like.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from paddle_trainers.errors import UserError
from paddle_trainers.kernels.quantized import NF4_LEVELS
from paddle_trainers.models.frozen.quantize import NF4Matrix, ScaleCodes
from paddle_trainers.models.weights import NamedArray

_CODES = ""
_STATE = ".quant_state.bitsandbytes__nf4"
_PARTS = (_CODES, _STATE, ".absmax", ".quant_map")
_NESTED_PARTS = (".nested_absmax", ".nested_quant_map")


def with_nf4_matrices(arrays: Iterable[NamedArray], folder: Path) -> Iterator[tuple[str, np.ndarray | NF4Matrix]]:
    """The arrays, with the parts of each quantized matrix joined as soon as all have come."""
    waiting: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for stored_name, array in arrays:
        layer, weight, part = stored_name.partition(".weight")
        is_codes = weight and array.ndim == 2 and 1 in array.shape and array.dtype == np.uint8
        if not (part or is_codes):
            yield stored_name, array
            continue
        name = layer + weight
        waiting[name][part] = array
        try:
            matrix = _joined(waiting[name])
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder}: {name} is not an NF4 matrix ({error}). Fetch the files again.") from error
        if matrix is not None:
            del waiting[name]
            yield name, matrix
    if waiting:
        raise UserError(f"{folder} lacks a part of the NF4 matrix {next(iter(waiting))}. Fetch the files again.")


def _joined(parts: Mapping[str, np.ndarray]) -> NF4Matrix | None:
    """None while a part is missing."""
    if not all(part in parts for part in _PARTS):
        return None
    state = json.loads(parts[_STATE].tobytes())
    is_nested = "nested_blocksize" in state
    if is_nested and not all(part in parts for part in _NESTED_PARTS):
        return None
    if not np.allclose(parts[".quant_map"].astype(np.float32), NF4_LEVELS, atol=0.01):
        raise ValueError("it has other levels")

    out_features, in_features = state["shape"]
    count = out_features * in_features
    blocks = math.ceil(count / state["blocksize"])
    packed = _vector(parts[_CODES], math.ceil(count / 2), np.uint8)
    scales: np.ndarray | ScaleCodes
    if is_nested:
        scales = ScaleCodes(
            codes=_vector(parts[".absmax"], blocks, np.uint8),
            levels=_vector(parts[".nested_quant_map"], 256, np.float32),
            scales=_vector(parts[".nested_absmax"], math.ceil(blocks / state["nested_blocksize"]), np.float32),
            block_size=state["nested_blocksize"],
            offset=float(state["nested_offset"]),
        )
    else:
        scales = _vector(parts[".absmax"], blocks, np.float32)
    return NF4Matrix(packed, scales, state["blocksize"], out_features, in_features)


def _vector(array: np.ndarray, length: int, dtype: type) -> np.ndarray:
    return array.reshape(length).astype(dtype, copy=False)
