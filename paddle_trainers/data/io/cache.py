"""Rows of arrays on disk, built once and memory-mapped by every process that needs them."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, TypedDict

import numpy as np
from filelock import FileLock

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


class RowStore:
    """Reads what RowWriter wrote. It pickles as its path, so loader workers share the pages."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = read_json_object(folder / "manifest.json")
        self.facts: dict[str, Any] = manifest["facts"]
        self._rows: int = manifest["rows"]
        self._files: dict[str, StoredFile] = manifest["files"]
        self._arrays = {name: _mapped(folder / name, file) for name, file in self._files.items()}

    def __reduce__(self) -> tuple[type["RowStore"], tuple[Path]]:
        return RowStore, (self.folder,)

    def __len__(self) -> int:
        return self._rows

    def row(self, column: str, index: int) -> np.ndarray:
        starts = self._arrays[f"{column}.starts"]
        return self._arrays[column][starts[index] : starts[index + 1]]

    def column(self, name: str) -> np.ndarray:
        """All rows' values, end to end."""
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
    if path.stat().st_size != file["bytes"]:
        raise ValueError(f"{path} has changed")
    if not file["bytes"]:  # An empty file cannot be mapped.
        return np.empty(0, file["type"])
    return np.asarray(np.memmap(path, file["type"], "r"))


def cached_rows(key: object, types: Mapping[str, str], build: Callable[[RowWriter], dict[str, Any]]) -> RowStore:
    """The rows stored under `key`. If there are none, one process runs `build` while the others wait.

    `types` gives each column's `array` type code. What `build` returns is kept as the store's `facts`.
    """
    # With all the code of data/ in the key, no upgrade can be served rows that older rules made.
    code = [file_digest(file) for file in sorted(_DATA_PACKAGE.rglob("*.py"))]
    folder = cache_folder("data") / digest([FORMAT_VERSION, code, types, key])[:32]
    store = _open_if_intact(folder)
    if store is not None:
        return store
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if _open_if_intact(folder) is None:  # Or else another process has built it meanwhile.
                _write_store(folder, types, build)
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache {folder.parent}: {error.strerror}. Set PADDLE_TRAINERS_CACHE to a folder "
            "that can be written."
        ) from error
    return RowStore(folder)


def _write_store(folder: Path, types: Mapping[str, str], build: Callable[[RowWriter], dict[str, Any]]) -> None:
    remove(folder)
    for leftover in list(folder.parent.glob(f".{folder.name}.*{PARTIAL_SUFFIX}")):
        remove(leftover)
    with staged(folder) as partial, ExitStack() as open_files:
        partial.mkdir()
        writer = RowWriter(partial, types, open_files)
        facts = build(writer)
        manifest = {"format_version": FORMAT_VERSION, "rows": writer.rows, "files": writer.flush(), "facts": facts}
        write_json(partial / "manifest.json", manifest)


def _open_if_intact(folder: Path) -> RowStore | None:
    try:
        store = RowStore(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return store if len(store) else None
