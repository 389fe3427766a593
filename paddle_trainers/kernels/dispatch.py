"""Chooses what fills each slot: the device's fused operation if it agrees with its twin, and otherwise the twin."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from paddle_trainers.console import notice
from paddle_trainers.framework import paddle
from paddle_trainers.kernels import cpu, cuda, native, probes, reference
from paddle_trainers.kernels.build import BuildError

OPS = (
    "embedding",
    "linear",
    "add_rms_norm",
    "add_layer_norm",
    "swiglu",
    "activate",
    "gated",
    "dropout",
    "rotary",
    "attention",
    "general_attention",
    "cached_attention",
    "cross_entropy",
    "sum_of_squares",
    "adamw",
)


class Kernels:
    """The operations of one device and precision, as attributes with the names and signatures in twins.py."""

    def __init__(self, fused: ModuleType | None = None, dtype: str = "float32") -> None:
        self._operations: dict[str, Callable[..., Any]] = {slot: getattr(reference, slot) for slot in OPS}
        for slot in OPS:
            if hasattr(fused, slot):
                self._adopt(slot, getattr(fused, slot), dtype)

    def _adopt(self, slot: str, operation: Callable[..., Any], dtype: str) -> None:
        try:
            probes.compare(slot, operation, self._operations[slot], dtype, probes.Sizes())
        except Exception as error:  # whatever goes wrong in a fused operation, its twin can stand in
            reason = str(error).strip().partition("\n")[0]
            notice(f"The fused {slot} is not used ({reason}). Plain Paddle operations run in its place.")
        else:
            self._operations[slot] = operation

    def __getattr__(self, slot: str) -> Callable[..., Any]:
        if slot not in OPS:
            raise AttributeError(slot)
        return self._operations[slot]

    @property
    def fused(self) -> list[str]:
        """The slots that hold a fused operation."""
        return [slot for slot in OPS if self._operations[slot] is not getattr(reference, slot)]


@cache
def _kernels(device: str, dtype: str) -> Kernels:
    if device == "gpu":
        return Kernels(cuda, dtype)
    if (device, dtype) != ("cpu", "float32"):
        return Kernels()
    try:
        native.functions()
    except BuildError as error:
        notice(f"The CPU kernels are not built ({error}). Plain Paddle operations run in their place, more slowly.")
        return Kernels()
    return Kernels(cpu, dtype)


def kernels_for(dtype: Any = "float32") -> Kernels:
    """The operations for the current device. The first call builds and checks them."""
    return _kernels(paddle.get_device().partition(":")[0], str(dtype).rpartition(".")[2].lower())
