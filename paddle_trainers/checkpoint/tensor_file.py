"""Writes a .safetensors file one tensor at a time, and takes its checksum on the way."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from paddle_trainers.checkpoint.manifest import FileEntry
from paddle_trainers.framework import paddle
from paddle_trainers.models.tensors import peek
from paddle_trainers.parallel import parts

Tensors: TypeAlias = Mapping[str, paddle.Tensor]

_TYPE_NAMES = {
    paddle.float64: "F64",
    paddle.float32: "F32",
    paddle.float16: "F16",
    paddle.bfloat16: "BF16",
    paddle.int64: "I64",
    paddle.int32: "I32",
    paddle.int16: "I16",
    paddle.int8: "I8",
    paddle.uint8: "U8",
    paddle.bool: "BOOL",
}
_ALIGNMENT = 8


def whole_bytes(tensor: paddle.Tensor) -> int:
    return math.prod(parts.whole_shape(tensor)) * parts.own_part(tensor).element_size()


def _in_file_order(tensors: Tensors) -> dict[str, paddle.Tensor]:
    """Wider types come first, so that every tensor is aligned."""
    return dict(sorted(tensors.items(), key=lambda item: (-parts.own_part(item[1]).element_size(), item[0])))


def _header(tensors: Tensors) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "np"}}
    start = 0
    for name, tensor in tensors.items():
        end = start + whole_bytes(tensor)
        dtype = _TYPE_NAMES[parts.own_part(tensor).dtype]
        entries[name] = {"dtype": dtype, "shape": parts.whole_shape(tensor), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _gathered(tensors: Tensors) -> Iterator[paddle.Tensor]:
    return map(parts.gather_whole, _in_file_order(tensors).values())


def write_tensors(path: Path, tensors: Tensors) -> FileEntry:
    """Of a tensor that is split over ranks, writes the whole. The other ranks then call `send_tensors`."""
    header = _header(_in_file_order(tensors))
    digest = hashlib.sha256(header)
    wholes = _gathered(tensors)
    try:
        with path.open("wb") as stream:
            stream.write(header)
            for whole in wholes:
                data = np.ascontiguousarray(peek(whole)).reshape(-1).view(np.uint8).data
                digest.update(data)
                stream.write(data)
            return {"bytes": stream.tell(), "sha256": digest.hexdigest()}
    except OSError:
        for _ in wholes:  # or the other ranks would wait for ever
            pass
        raise


def send_tensors(tensors: Tensors) -> None:
    """Gives this rank's parts to the one that writes."""
    for _ in _gathered(tensors):
        pass
