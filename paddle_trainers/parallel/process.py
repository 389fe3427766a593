"""This process's share of the machine: its threads and its memory. Imports no Paddle until threads are set."""

import ctypes
import gc
import math
import mmap
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path

import psutil

# From glibc's headers.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_MADV_HUGEPAGE = 14
# The files that hold a container's CPU quota and its period, under cgroups 2 and 1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

_threads = 1  # as Paddle starts


def local_ranks() -> int:
    """How many ranks run on this machine."""
    return int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))


def _container_cores() -> float:
    for files in _QUOTA_FILES:
        try:
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
        except (OSError, ValueError):  # no such file, or the quota is "max"
            continue
        if quota > 0:
            return quota / period
    return math.inf


def default_threads() -> int:
    """The physical cores that this process may use, shared among the ranks on this machine."""
    # Paddle and its launcher set OMP_NUM_THREADS=1 by themselves, so only a higher value is the user's choice.
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 1:
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    physical = psutil.cpu_count(logical=False) or allowed
    cores = int(min(allowed, physical, _container_cores()))
    return max(1, cores // local_ranks())


def use_threads(count: int | None = None) -> int:
    """Sets the threads of Paddle and the kernels, and returns their number. On a CPU, also tunes the allocator."""
    from paddle_trainers.framework import paddle
    from paddle_trainers.kernels import native

    global _threads
    count = count or default_threads()
    _threads = count
    paddle.base.core.set_num_threads(count)
    native.set_threads(count)
    if paddle.get_device() == "cpu":
        keep_freed_memory()
    return count


def threads_in_use() -> int:
    return _threads


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = _threads
    use_threads(count)
    try:
        yield
    finally:
        use_threads(before)


@contextmanager
def on_device(device: str) -> Iterator[None]:
    from paddle_trainers.framework import paddle

    before = paddle.get_device()
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(before)


def on_the_cpu() -> AbstractContextManager[None]:
    """For work that only moves weights, and should take none of a GPU's memory."""
    return on_device("cpu")


@cache
def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, in huge pages, where it would have the system zero small pages at every step.

    The heap is grown once, by address space that costs no memory until it is used. Call this before loading a model.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if any(limit != resource.RLIM_INFINITY for limit in limits):  # which count unused addresses too
        return
    libc.malloc.restype = ctypes.c_void_p
    size = psutil.virtual_memory().available // (2 * local_ranks())
    start = libc.malloc(ctypes.c_size_t(size))
    if start:
        first_page = start + (-start) % mmap.PAGESIZE  # rounded up
        libc.madvise(ctypes.c_void_p(first_page), ctypes.c_size_t(size - mmap.PAGESIZE), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def release_freed_memory() -> None:
    """Gives back what `keep_freed_memory` holds on to, and a GPU's cache."""
    from paddle_trainers.framework import paddle

    gc.collect()  # a trainer and its parts refer to each other
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
        keep_freed_memory.cache_clear()  # the heap that it grew is gone
    if paddle.get_device().startswith("gpu"):
        paddle.device.cuda.empty_cache()


def peak_resident_mb() -> float:
    """The most memory that this process has used at once, in MiB."""
    if sys.platform == "linux":  # getrusage there would count the peak of the process that started this one
        for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) / 1024
    units_per_mib = 2**20 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mib
