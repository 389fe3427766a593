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
    group = _group_limit(swap)
    share = "a rank's share of " if local_ranks() > 1 else ""
    with_swap = " with its swap" if group > _group_limit(0) else ""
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


def _group_limit(free_swap: int) -> float:
    """With the swap that the group may use. Version 2 of cgroups limits that apart, and version 1 with the memory."""
    version_2 = _tightest("", "memory.max") + min(free_swap, _tightest("", "memory.swap.max"))
    version_1 = _tightest("memory", "memory.limit_in_bytes") + free_swap
    return min(version_2, version_1, _tightest("memory", "memory.memsw.limit_in_bytes"))


def _tightest(controllers: str, name: str) -> float:
    """The least number in the files of this name."""
    files = [folder / name for folder in _group_folders(controllers)]
    texts = [file.read_text().strip() for file in files if file.exists()]
    return min((int(text) for text in texts if text != "max"), default=math.inf)


def _group_folders(controllers: str) -> Iterator[Path]:
    """Of this process's control group, and of those above it."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, named, path = line.split(":", 2)
        if named == controllers:
            group = Path(path.lstrip("/"))
            yield from (_GROUPS / controllers / each for each in (group, *group.parents))
