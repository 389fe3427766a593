"""Ends the jobs of a gate that could not do so itself, as after SIGKILL. A paused job would otherwise stay for ever."""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO
from weakref import WeakSet

import psutil

from paddle_trainers.bench.launch.process_tree import ProcessTree

_pipes: WeakSet[IO[bytes]] = WeakSet()


@dataclass(frozen=True)
class Watchdog:
    mark: str  # begins the mark of each job
    pipe: IO[bytes]

    def watch(self, pid: int) -> None:
        """A job's first process. It may lose the mark, by clearing its environment or setting its title."""
        with suppress(BrokenPipeError):
            self.pipe.write(f"{pid}\n".encode())


@contextmanager
def start_watchdog() -> Iterator[Watchdog]:
    """No job of this block outlives it, or this process."""
    mark = uuid.uuid4().hex
    command = [sys.executable, "-m", __name__, mark]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        assert process.stdin is not None
        _pipes.add(process.stdin)
        yield Watchdog(mark, process.stdin)


def _close_pipes() -> None:
    """A watchdog acts when its pipe is closed, so a fork of the gate's caller must not hold that open."""
    for pipe in _pipes:
        pipe.close()


os.register_at_fork(after_in_child=_close_pipes)


def _keep_watch(mark: str) -> None:
    roots = []
    for line in sys.stdin:  # ends when the gate closes the pipe, or dies
        with suppress(psutil.Error):
            roots.append(psutil.Process(int(line)))
    ProcessTree(mark, [root.pid for root in roots if root.is_running()]).end()


if __name__ == "__main__":
    _keep_watch(sys.argv[1])
