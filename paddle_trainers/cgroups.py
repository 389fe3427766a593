"""The memory limit of this process's control group, such as a container's."""

import math
from collections.abc import Iterator
from pathlib import Path

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def group_limit(free_swap: int) -> float:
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
