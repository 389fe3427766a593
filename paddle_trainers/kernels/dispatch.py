"""Chooses each op's implementation: the device's fused one if it agrees with the reference, and else the reference."""

from collections.abc import Sequence
from copy import copy
from functools import cache
from types import ModuleType

from paddle_trainers.console import notice
from paddle_trainers.framework import paddle
from paddle_trainers.kernels import cpu, cuda, native, probes, reference
from paddle_trainers.kernels.build import BuildError
from paddle_trainers.kernels.cpu import bf16
from paddle_trainers.kernels.projection import Projection


class Kernels:
    """The ops of one device and precision. Each starts as its reference, and gives way to its namesake in `backend`.

    To add an op, write its reference, list it here, and give it a probe. Fused versions are optional.
    """

    embedding = staticmethod(reference.embedding)
    linear = staticmethod(reference.linear)
    add_rms_norm = staticmethod(reference.add_rms_norm)
    add_layer_norm = staticmethod(reference.add_layer_norm)
    scaled_sum = staticmethod(reference.scaled_sum)
    qk_norm = staticmethod(reference.qk_norm)
    swiglu = staticmethod(reference.swiglu)
    activate = staticmethod(reference.activate)
    gated = staticmethod(reference.gated)
    dropout = staticmethod(reference.dropout)
    rotary = staticmethod(reference.rotary)
    attention = staticmethod(reference.attention)
    general_attention = staticmethod(reference.general_attention)
    cached_attention = staticmethod(reference.cached_attention)
    cross_entropy = staticmethod(reference.cross_entropy)
    sum_of_squares = staticmethod(reference.sum_of_squares)
    adamw = staticmethod(reference.adamw)
    adafactor = staticmethod(reference.adafactor)

    def __init__(self, backend: ModuleType | None = None, dtype: str = "float32") -> None:
        self.fused: list[str] = []  # the ops that run the backend's version
        for op in OPS:
            candidate = getattr(backend, op, None)
            if candidate is not None and _agrees_with_reference(op, candidate, dtype):
                setattr(self, op, candidate)
                self.fused.append(op)

    def project(self, x: paddle.Tensor, projections: Sequence[Projection]) -> paddle.Tensor:
        """`linear`, and then each projection's epilogue."""
        if not any(projection.epilogue for projection in projections):
            return self.linear(x, projections)
        outputs = []
        for projection in projections:
            y = self.linear(x, [projection])
            outputs.append(projection.epilogue(x, y) if projection.epilogue else y)
        return outputs[0] if len(outputs) == 1 else paddle.concat(outputs, axis=1)


OPS = tuple(name for name, value in vars(Kernels).items() if isinstance(value, staticmethod))


def _agrees_with_reference(op: str, candidate: probes.Implementation, dtype: str) -> bool:
    try:
        probes.compare(op, candidate, getattr(reference, op), dtype, probes.ProbeSizes())
    except Exception as error:  # whatever goes wrong in a fused op, its reference can stand in
        reason = str(error).strip().partition("\n")[0]
        notice(f"The fused {op} is not used ({reason}). Plain Paddle operations run in its place.")
        return False
    return True


@cache
def _kernels(device: str, dtype: str) -> Kernels:
    if device == "gpu":
        return Kernels(cuda, dtype)
    if device != "cpu" or dtype not in ("float32", "bfloat16"):
        return Kernels()
    if dtype == "bfloat16":
        return _cpu_bf16_kernels()
    try:
        native.functions()
    except BuildError as error:
        notice(f"The CPU kernels are not built ({error}). Plain Paddle operations run in their place, more slowly.")
        return Kernels()
    return Kernels(cpu, dtype)


def _cpu_bf16_kernels() -> Kernels:
    """Those of float32, but for the few that differ."""
    kernels = copy(_kernels("cpu", "float32"))
    if "linear" not in kernels.fused:
        notice("bf16 needs the fused kernels on a CPU, so this run is in float32.")
        return kernels
    if not bf16.has_instructions():
        notice("This processor has no bf16 instructions. bf16 saves memory here, and the products stay in float32.")
    differing = Kernels(bf16, "bfloat16")
    for op in differing.fused:
        setattr(kernels, op, getattr(differing, op))
    return kernels


def kernels_for(dtype: str | paddle.dtype = "float32") -> Kernels:
    """The ops for the current device. The first call builds and checks them."""
    device = paddle.get_device().partition(":")[0]
    dtype_name = str(dtype).rpartition(".")[2].lower()
    return _kernels(device, dtype_name)
