"""Ends the jobs of a gate that could not do so itself, as after SIGKILL. A paused job would otherwise stay for ever."""

import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from paddle_trainers.bench.launch.process_tree import ProcessTree


@contextmanager
def watched_mark() -> Iterator[str]:
    """A new mark for the jobs of this block. None of them outlives it, or this process."""
    mark = uuid.uuid4().hex
    command = [sys.executable, "-m", __name__, mark]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield mark


if __name__ == "__main__":
    sys.stdin.read()  # returns when the gate closes the pipe, or dies
    ProcessTree(sys.argv[1]).end()
