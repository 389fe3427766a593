"""This process's share of the machine: its threads and its memory. Imports no Paddle until threads are set."""

import ctypes
import math
import os
import platform
import resource
import sys
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _container_cores() -> float:
    """The CPU quota of a container, under either version of cgroups."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split()
            return int(quota) / int(period) if int(quota) > 0 else math.inf
        except (OSError, ValueError):
            continue
    return math.inf


def default_threads() -> int:
    """The physical cores that this process may use, shared among the ranks on this machine."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed, _container_cores())
    share = max(1, int(cores) // int(os.environ.get("PADDLE_LOCAL_SIZE", "1")))
    # Paddle and its launcher set OMP_NUM_THREADS=1 by themselves, so only a higher value is the user's choice.
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() and int(asked) > 1 else share


def use_threads(count: int | None = None) -> int:
    """Gives Paddle and the kernels `count` threads, or the default, and returns the number."""
    from paddle_trainers.framework import paddle
    from paddle_trainers.kernels import native

    count = count or default_threads()
    paddle.base.core.set_num_threads(count)
    native.set_threads(count)
    return count


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, which would have to zero their pages again at each step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def peak_resident_mb() -> float:
    """The most memory that this process has held, in MiB."""
    if sys.platform == "linux":  # getrusage there would count the peak of the process that started this one
        for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)
