"""Makes Paddle and PaddleNLP treat the plug-in as they treat a GPU. Nothing of paddle_trainers is patched."""

import functools
import sys
import time
from types import SimpleNamespace
from unittest import mock

from paddle_trainers.framework import paddle
from tests.simulated_device import cuda_ops

# isort: split
import paddle.distributed.sharding
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer import HybridParallelClipGrad
from paddle.distributed.fleet.utils import hybrid_parallel_util
from paddlenlp.utils import tools

DEVICE_NAME = "Simulated GPU"
DEVICE_BYTES = 80 * 2**30  # which it claims to have
STAGE3_SEGMENT_SIZE = 1024  # stage 3 leaves smaller weights whole, and by default those are all of a tiny model's


class _Event:
    """A CUDA event. The device finishes its work at once, so the host's clock is the device's."""

    def __init__(self, device=None, enable_timing=False, blocking=False, interprocess=False):
        self.enable_timing = enable_timing
        self.recorded_at = None
        self.is_awaited = False

    def record(self, stream=None):
        self.recorded_at = time.perf_counter()

    def synchronize(self):
        self.is_awaited = True

    def elapsed_time(self, end):
        assert self.enable_timing and end.enable_timing, "both events need enable_timing"
        assert self.recorded_at and end.recorded_at, "both events must have been recorded"
        assert end.is_awaited, "the later event may not have happened yet"
        return 1000 * (end.recorded_at - self.recorded_at)


def put_on() -> None:
    _add_cuda_operations()
    _add_cuda_functions()
    _allow_bfloat16()
    _tell_paddlenlp()
    shard = paddle.distributed.sharding.group_sharded_parallel
    paddle.distributed.sharding.group_sharded_parallel = functools.partial(shard, segment_size=STAGE3_SEGMENT_SIZE)


def _add_cuda_operations() -> None:
    for operation in cuda_ops.OPERATIONS:
        setattr(paddle._C_ops, operation.__name__, operation)

    cuda_flags = {"FLAGS_cudnn_deterministic": False, "FLAGS_flash_attn_version": 2}
    get_flags = paddle.get_flags

    def with_cuda_flags(names):
        names = [names] if isinstance(names, str) else names
        return {name: cuda_flags[name] if name in cuda_flags else get_flags(name)[name] for name in names}

    _replace_everywhere(get_flags, with_cuda_flags)

    def attention_backend(parameters):
        return "math" if parameters.dtype[0] == paddle.float32 else "flash_attn"

    sdpa = sys.modules["paddle.nn.functional.sdpa"]
    sdpa.select_sdp_for_sdpa = attention_backend
    sdpa.init_config = lambda: None


def _add_cuda_functions() -> None:
    """The memory figures are real: Paddle's allocator counts for a plug-in too."""
    cuda = paddle.device.cuda
    core = paddle.base.core

    def peak(statistic):
        return core.device_memory_stat_peak_value(statistic, int(paddle.get_device().partition(":")[2]))

    cuda.max_memory_allocated = lambda: peak("Allocated")
    cuda.max_memory_reserved = lambda: peak("Reserved")
    cuda.get_device_name = lambda: DEVICE_NAME
    cuda.get_device_properties = lambda: SimpleNamespace(total_memory=DEVICE_BYTES)
    cuda.get_device_capability = lambda: (8, 0)
    cuda.device_count = lambda: core.get_custom_device_count("gpu")
    paddle.device.Event = _Event

    convert = paddle.device._convert_to_place

    def to_place(device):
        is_numbered_gpu = isinstance(device, str) and device.startswith("gpu:")
        return paddle.CustomPlace("gpu", int(device[4:])) if is_numbered_gpu else convert(device)

    _replace_everywhere(convert, to_place)
    _replace_everywhere(paddle.get_cuda_rng_state, paddle.get_rng_state)
    broadcast_inputs = hybrid_parallel_util.broadcast_input_data

    def broadcast_to_the_plugin(*arguments, **named):
        with mock.patch.object(paddle, "CUDAPlace", functools.partial(paddle.CustomPlace, "gpu")):
            return broadcast_inputs(*arguments, **named)

    _replace_everywhere(broadcast_inputs, broadcast_to_the_plugin)


def _allow_bfloat16() -> None:
    """Paddle gives it only to the plug-ins that it knows by name."""
    sys.modules["paddle.amp.auto_cast"]._is_custom_device_bfloat16_supported = lambda: True
    paddle._C_ops.c_identity = lambda x, *_: x.clone()
    clip = HybridParallelClipGrad._comm_and_clip

    def clip_as_on_a_gpu(*arguments):
        with mock.patch.object(paddle, "CustomPlace", type("NoPlace", (), {})):
            return clip(*arguments)

    HybridParallelClipGrad._comm_and_clip = clip_as_on_a_gpu


def _tell_paddlenlp() -> None:
    _replace_everywhere(tools.get_env_device, lambda: "gpu")


def _replace_everywhere(function, replacement) -> None:
    """In its own module, and in those that have imported it."""
    getattr(function, "__globals__", {})[function.__name__] = replacement
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(function.__name__) is function:
            setattr(module, function.__name__, replacement)
