"""What the device has been asked to do. Use it inside a rank:

with counting() as counts:
    trainer.train()
assert counts.reads <= 2
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from functools import cache
from pathlib import Path

from tests.simulated_device.build import LIBRARY_NAME


@dataclass
class Counts:
    """In the order of counters.h."""

    uploads: int = 0  # copies from the host
    uploaded_bytes: int = 0
    reads: int = 0  # copies to the host, each of which waits for the device
    read_bytes: int = 0
    syncs: int = 0  # calls of paddle.device.synchronize
    kernels: int = 0
    collectives: int = 0

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))


@cache
def _counters() -> ctypes.Array:
    library = ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY_NAME)))
    return (ctypes.c_int64 * len(fields(Counts))).in_dll(library, "simulated_counters")


def so_far() -> Counts:
    return Counts(*_counters())


@contextmanager
def counting() -> Iterator[Counts]:
    """The counts of the block, which are filled in as it ends."""
    counts = Counts()
    before = so_far()
    yield counts
    vars(counts).update(vars(so_far() - before))


@contextmanager
def as_one_kernel() -> Iterator[None]:
    """Whatever the block does is counted as one kernel."""
    counts = so_far()
    yield
    counts.kernels += 1
    _counters()[:] = astuple(counts)
