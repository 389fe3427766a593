"""How much memory this rank may take."""

import math
import resource
from typing import NamedTuple

import psutil

from paddle_trainers.cgroups import group_limit
from paddle_trainers.parallel.process import local_ranks


class Limit(NamedTuple):
    """`size` is in bytes, and includes what the process holds already."""

    size: float
    name: str


def in_words(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"


def host_limit() -> Limit:
    """The tightest one. The ranks on this machine share its memory, and their container's."""
    held = psutil.Process().memory_info()
    swap = psutil.swap_memory().free
    free = psutil.virtual_memory().available + swap
    group = group_limit(swap)
    share = "a rank's share of " if local_ranks() > 1 else ""
    with_swap = " with its swap" if group > group_limit(0) else ""
    limits = [
        Limit(held.rss + free / local_ranks(), f"{share}the machine's free memory"),
        Limit(group / local_ranks(), f"{share}the cgroup's limit{with_swap}"),
        _process_limit(resource.RLIMIT_AS, held.vms - held.rss, "ulimit -v"),
        _process_limit(resource.RLIMIT_DATA, getattr(held, "data", held.rss) - held.rss, "ulimit -d"),
    ]
    return min(limits)


def _process_limit(kind: int, reserved: int, name: str) -> Limit:
    """Such a limit also counts addresses that are `reserved` and hold nothing."""
    size, _ = resource.getrlimit(kind)
    if size == resource.RLIM_INFINITY:
        return Limit(math.inf, name)
    if reserved <= 0:  # the pages of libraries' code are held, and `ulimit -d` does not count them
        return Limit(size - reserved, f"{name} ({in_words(size)}, plus {in_words(-reserved)} of libraries' code)")
    return Limit(size - reserved, f"{name} ({in_words(size)}, less {in_words(reserved)} that libraries reserve)")
