"""Opens a file that may be gzip, and refuses one that unpacks to far more than real data does."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from paddle_trainers.errors import UserError

GZIP_MAGIC = b"\x1f\x8b"
MAX_EXPANSION = 200
EXPANSION_ALLOWANCE = 64 * 2**20
_BYTES_OF_A_VALUE = 16  # what a cell or an item of a list counts as, even if it is empty

ByteStream = IO[bytes] | gzip.GzipFile


def check_expansion(path: Path, unpacked_bytes: int, packed_bytes: int, allowance: int = EXPANSION_ALLOWANCE) -> None:
    """Refuse a compressed file that grows as no real data does. Text packs to between a third and a twentieth."""
    if unpacked_bytes > max(allowance, MAX_EXPANSION * packed_bytes):
        raise UserError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size, which is the limit. "
            "If it is real data, unpack it, or save it as JSON Lines, and use that file."
        )


def check_repeats(path: Path, characters: int, values: int, packed_bytes: int) -> None:
    """The same for formats that store a repeated value once. Real data repeats long texts, such as a system prompt."""
    check_expansion(path, characters // 10 + values * _BYTES_OF_A_VALUE, packed_bytes)


class _LimitedGzipFile(gzip.GzipFile):
    """Stops at the expansion limit, measured against the bytes consumed so far so that a bomb fails early."""

    def __init__(self, path: Path, packed: IO[bytes]) -> None:
        super().__init__(fileobj=packed)
        self._path = path
        self._packed = packed

    def _checked(self, data: bytes) -> bytes:
        check_expansion(self._path, self.tell(), self._packed.tell())
        return data

    def read(self, size: int | None = -1) -> bytes:
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))


@contextmanager
def open_bytes(path: Path) -> Iterator[ByteStream]:
    """The file's content, unpacked if it is gzip."""
    try:
        with path.open("rb") as stream:
            is_gzip = stream.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC)
            yield _LimitedGzipFile(path, stream) if is_gzip else stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged or incomplete gzip file ({error}). Copy it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
