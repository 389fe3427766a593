"""How much memory this rank may take."""

import math
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from paddle_trainers.parallel.process import local_ranks

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By the controllers that a line of _OWN_GROUPS names, under cgroups 2 and 1.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


class Limit(NamedTuple):
    """`size` is in bytes, and includes what the process holds already."""

    size: float
    name: str


def host_limit() -> Limit:
    """The tightest one. The ranks on this machine share its memory, and their container's."""
    held = psutil.Process().memory_info()
    swap = psutil.swap_memory().free
    limits = [
        Limit(held.rss + (psutil.virtual_memory().available + swap) / local_ranks(), "the machine's free memory"),
        Limit((min(_group_limits(), default=math.inf) + swap) / local_ranks(), "the cgroup's limit"),
        _process_limit(resource.RLIMIT_AS, held.vms - held.rss, "ulimit -v"),
        _process_limit(resource.RLIMIT_DATA, getattr(held, "data", held.rss) - held.rss, "ulimit -d"),
    ]
    return min(limits)


def _process_limit(kind: int, reserved: int, name: str) -> Limit:
    """Such a limit also counts addresses that are `reserved` and hold nothing."""
    size, _ = resource.getrlimit(kind)
    return Limit(math.inf if size == resource.RLIM_INFINITY else size - reserved, name)


def _group_limits() -> Iterator[int]:
    """Of this process's control group, and of those above it."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers not in _LIMIT_FILES:
            continue
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            file = _GROUPS / controllers / each / _LIMIT_FILES[controllers]
            text = file.read_text().strip() if file.exists() else "max"
            if text != "max":
                yield int(text)
