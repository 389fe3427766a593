"""Follows a running job's step lines."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from paddle_trainers.bench.launch.process_tree import ProcessTree
from paddle_trainers.bench.records.logs import parse_line

_STANDARD_STREAMS = (1, 2)
_LONGEST_LINE = 2**16  # a progress bar may never end its line

FileId = tuple[int, int]


class StepWatch:
    """Reads the job's log, and any other file that one of its processes prints to.

    Paddle's launcher gives each rank a file, and copies from there to its own output only every few seconds.
    """

    def __init__(self, log: Path, tree: ProcessTree) -> None:
        self.step = -1  # the last that was printed
        self.lines = 0  # with a new step
        self.files: dict[FileId, BinaryIO] = {_identity(log.stat()): log.open("rb", buffering=0)}
        self._unended: dict[FileId, bytes] = {}
        self._tree = tree

    def find_files(self) -> None:
        """What a file holds when it is found is passed over, since that may be an earlier run's."""
        self._tree.refresh()
        streams = [f"/proc/{pid}/fd/{number}" for pid in self._tree.members for number in _STANDARD_STREAMS]
        for stream in streams:
            with suppress(OSError):  # The process has ended.
                status = os.stat(stream)
                if stat.S_ISREG(status.st_mode) and _identity(status) not in self.files:
                    file = Path(stream).open("rb", buffering=0)  # noqa: SIM115 (until `close`)
                    file.seek(0, os.SEEK_END)
                    self.files[_identity(status)] = file

    def read(self) -> None:
        for identity, file in self.files.items():
            *lines, unended = (self._unended.get(identity, b"") + file.read()).split(b"\n")
            self._unended[identity] = unended[-_LONGEST_LINE:]
            for line in lines:
                values = parse_line(line.decode("utf-8", "replace"))
                if values and values["step"] > self.step:
                    self.step = int(values["step"])
                    self.lines += 1

    def close(self) -> None:
        for file in self.files.values():
            file.close()


def _identity(status: os.stat_result) -> FileId:
    return status.st_dev, status.st_ino
