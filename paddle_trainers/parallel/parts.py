"""What a rank holds of a weight, where Paddle's fleet has split the model."""

import math
from typing import TypeAlias

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group

Tensor: TypeAlias = paddle.Tensor

STAGE3_PREFIX = "slice@"  # before a parameter's name, it names this rank's slice to the optimizer


def _is_flat_slice(weight: Tensor) -> bool:
    """Stage 3 flattens a weight, pads it, and leaves each rank an equal piece in `fw_storage`."""
    return getattr(weight, "fw_storage", None) is not None


def is_tensor_slice(weight: Tensor) -> bool:
    return getattr(weight, "is_distributed", False)


def _sharding_group() -> Group:
    return fleet.get_hybrid_communicate_group().get_sharding_parallel_group()


def _tensor_group() -> Group:
    return fleet.get_hybrid_communicate_group().get_model_parallel_group()


def mark_second_copies(model: paddle.nn.Layer) -> None:
    """Paddle's pipeline means to, but compares a parameter's name with an attribute's, and so marks none."""
    for shared in getattr(model, "shared_comm", {}).values():
        for attribute in shared["weight_attr"]:
            getattr(shared["layer"], attribute).is_firstly_shared = paddle.distributed.get_rank() == min(
                shared["ranks"]
            )


def is_second_copy(weight: Tensor) -> bool:
    """A pipeline's last stage has one of a tied embedding."""
    return not getattr(weight, "is_firstly_shared", True)


def own_part(weight: Tensor) -> Tensor:
    return weight.fw_storage if _is_flat_slice(weight) else weight


def whole_shape(weight: Tensor) -> list[int]:
    shape = list(weight.shape)
    if is_tensor_slice(weight):
        shape[weight.split_axis] *= _tensor_group().nranks
    return shape


@paddle.no_grad()
def gather_whole(weight: Tensor) -> Tensor:
    """All the ranks that hold a part of it must call this."""
    parts: list[Tensor] = []
    if _is_flat_slice(weight):
        paddle.distributed.all_gather(parts, weight.fw_storage, _sharding_group())
        return paddle.concat(parts)[: math.prod(weight.shape)].reshape(weight.shape)
    if is_tensor_slice(weight):
        paddle.distributed.all_gather(parts, weight, _tensor_group())
        return paddle.concat(parts, weight.split_axis)
    return weight


def cut_own_part(weight: Tensor, whole: np.ndarray) -> np.ndarray:
    """The values for `own_part(weight)`."""
    if _is_flat_slice(weight):
        (length,) = weight.fw_storage.shape
        start = _sharding_group().rank * length
        piece = whole.reshape(-1)[start : start + length]
        return np.pad(piece, (0, length - len(piece)))
    if is_tensor_slice(weight):
        return np.array_split(whole, _tensor_group().nranks, weight.split_axis)[_tensor_group().rank]
    return whole


def as_optimized(parameter: Tensor) -> Tensor:
    """A parameter with the name, shape and type under which the optimizer keeps this one's state."""
    if not _is_flat_slice(parameter):
        return parameter
    piece = parameter.fw_storage
    return paddle.base.framework.EagerParamBase(piece.shape, piece.dtype, name=STAGE3_PREFIX + parameter.name)


def holders(parameter: Tensor) -> int:
    """How many ranks' optimizers are given the same values of this parameter's gradient."""
    groups = fleet.get_hybrid_communicate_group()
    count = groups.get_data_parallel_world_size()
    if not is_tensor_slice(parameter):
        count *= groups.get_model_parallel_world_size()
    if hasattr(parameter, "unslice"):  # stage 3 leaves small weights whole
        count *= groups.get_sharding_parallel_world_size()
    return count
