"""Rows of arrays on disk, built once and memory-mapped by every process that needs them."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypedDict

import numpy as np
from filelock import FileLock

from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.storage import PARTIAL_SUFFIX, cache_folder, read_json_object, remove, staged, write_json

FORMAT_VERSION = 1
_FLUSH_ROWS = 4096
_DATA_PACKAGE = Path(__file__).parents[1]


class StoredFile(TypedDict):
    """What the manifest says of one file. `type` is an `array` type code."""

    type: str
    bytes: int
    sha256: str


def digest(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    content = hashlib.sha256()
    try:
        with path.open("rb") as stream:
            while block := stream.read(2**20):
                content.update(block)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return content.hexdigest()


class _ArrayFile:
    """A file of numbers of one type, written through a buffer and hashed on the way."""

    def __init__(self, stream: IO[bytes], type_code: str) -> None:
        self.buffer: array[Any] = array(type_code)
        self._stream = stream
        self._hash = hashlib.sha256()

    def clear(self) -> None:
        del self.buffer[:]
        self._stream.seek(0)
        self._stream.truncate()
        self._hash = hashlib.sha256()

    def flush(self) -> StoredFile:
        self._stream.write(self.buffer)
        self._hash.update(self.buffer)
        del self.buffer[:]
        return StoredFile(type=self.buffer.typecode, bytes=self._stream.tell(), sha256=self._hash.hexdigest())


class RowWriter:
    """Appends rows. Each column is a file of values and a file of the index at which each row starts."""

    def __init__(self, folder: Path, types: Mapping[str, str], open_files: ExitStack) -> None:
        def create(name: str, type_code: str) -> _ArrayFile:
            return _ArrayFile(open_files.enter_context((folder / name).open("wb")), type_code)

        self._values = {name: create(name, type_code) for name, type_code in types.items()}
        self._starts = {name: create(f"{name}.starts", "q") for name in types}
        self.clear()

    def add(self, **columns: Sequence[float]) -> None:
        for name, values in self._values.items():
            values.buffer.extend(columns[name])
            self._totals[name] += len(columns[name])
            self._starts[name].buffer.append(self._totals[name])
        self.rows += 1
        if self.rows % _FLUSH_ROWS == 0:
            self.flush()

    def clear(self) -> None:
        """Start again with no rows."""
        for values in self._values.values():
            values.clear()
        for starts in self._starts.values():
            starts.clear()
            starts.buffer.append(0)
        self._totals = dict.fromkeys(self._values, 0)
        self.rows = 0

    def flush(self) -> dict[str, StoredFile]:
        """Write what is buffered, and describe each file so far."""
        files = {name: values.flush() for name, values in self._values.items()}
        for name, starts in self._starts.items():
            files[f"{name}.starts"] = starts.flush()
        return files


class RowStore(ABC):
    """Rows of named arrays. `facts` is what their builder found out about them."""

    facts: dict[str, Any]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row(self, column: str, index: int) -> np.ndarray: ...

    @abstractmethod
    def column(self, name: str) -> np.ndarray:
        """All rows' values, end to end."""

    @abstractmethod
    def lengths(self, column: str) -> np.ndarray: ...

    @abstractmethod
    def content_digest(self, columns: Iterable[str]) -> str: ...


class CachedStore(RowStore):
    """Reads what RowWriter wrote. It pickles as its path, so loader workers share the pages."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = read_json_object(folder / "manifest.json")
        self.facts = manifest["facts"]
        self._rows: int = manifest["rows"]
        self._files: dict[str, StoredFile] = manifest["files"]
        self._arrays = {name: _mapped(folder / name, file) for name, file in self._files.items()}

    def __reduce__(self) -> tuple[type["CachedStore"], tuple[Path]]:
        return CachedStore, (self.folder,)

    def __len__(self) -> int:
        return self._rows

    def row(self, column: str, index: int) -> np.ndarray:
        starts = self._arrays[f"{column}.starts"]
        return self._arrays[column][starts[index] : starts[index + 1]]

    def column(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def lengths(self, column: str) -> np.ndarray:
        return np.diff(self._arrays[f"{column}.starts"])

    def content_digest(self, columns: Iterable[str]) -> str:
        hashes = []
        for column in columns:
            hashes.append(self._files[column]["sha256"])
            hashes.append(self._files[f"{column}.starts"]["sha256"])
        return digest(hashes)


def _mapped(path: Path, file: StoredFile) -> np.ndarray:
    if not file["bytes"]:  # An empty file cannot be mapped.
        return np.empty(0, file["type"])
    return np.asarray(np.memmap(path, file["type"], "r"))


def cached_rows(
    key: object, types: Mapping[str, str], build: Callable[[RowWriter], dict[str, Any]], *, private: bool = False
) -> CachedStore:
    """The rows stored under `key`. If there are none or they are damaged, one process runs `build` while others wait.

    `types` gives each column's `array` type code. What `build` returns is kept as the store's `facts`. Only
    their owner can read `private` rows.
    """
    # With all the code of data/ in the key, no upgrade can be served rows that older rules made.
    code = [file_digest(file) for file in sorted(_DATA_PACKAGE.rglob("*.py"))]
    owner = os.getuid() if private else None
    folder = cache_folder("data") / digest([FORMAT_VERSION, code, types, key, owner])[:32]
    if _is_intact(folder):
        return CachedStore(folder)
    with writing_cache(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not _is_intact(folder):  # Or else another process has built it meanwhile.
                _write_store(folder, types, build, 0o700 if private else 0o777)
    return CachedStore(folder)


@contextmanager
def writing_cache(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache {folder}: {error.strerror}. Set PADDLE_TRAINERS_CACHE to a folder that can "
            "be written."
        ) from error


def _write_store(
    folder: Path, types: Mapping[str, str], build: Callable[[RowWriter], dict[str, Any]], mode: int
) -> None:
    if folder.exists():
        notice(f"The cached rows in {folder} are damaged, so they are built again.")
    remove(folder)
    for leftover in list(folder.parent.glob(f".{folder.name}.*{PARTIAL_SUFFIX}")):
        remove(leftover)
    with staged(folder) as partial, ExitStack() as open_files:
        partial.mkdir(mode)
        writer = RowWriter(partial, types, open_files)
        facts = build(writer)
        manifest = {"format_version": FORMAT_VERSION, "rows": writer.rows, "files": writer.flush(), "facts": facts}
        write_json(partial / "manifest.json", {**manifest, "sha256": _seal(folder, manifest)})


def _seal(folder: Path, manifest: Mapping[str, object]) -> str:
    """A hash of the manifest as it reads back, and of the key that it was written for."""
    return digest([folder.name, json.loads(json.dumps(manifest))])


def _is_intact(folder: Path) -> bool:
    """Whether every byte is as it was written."""
    try:
        manifest = read_json_object(folder / "manifest.json")
        if manifest.pop("sha256", None) != _seal(folder, manifest):
            return False
        return all(file_digest(folder / name) == file["sha256"] for name, file in manifest["files"].items())
    except UserError:
        return False
