"""Rows of arrays on disk, built once and memory-mapped by every process that needs them."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from paddle_trainers.errors import UserError
from paddle_trainers.storage import PARTIAL_SUFFIX, cache_folder, read_json_object, remove, staged, write_json

FORMAT_VERSION = 1
_FLUSH_ROWS = 4096


def digest(value: Any) -> str:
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


class RowWriter:
    """Appends rows. Each column is a file of values and a file of the index at which each row starts."""

    def __init__(self, folder: Path, types: Mapping[str, str], files: ExitStack) -> None:
        self._values = {name: array(code) for name, code in types.items()}
        self._starts = {name: array("q") for name in types}
        self._buffers = {**self._values, **{f"{name}.starts": starts for name, starts in self._starts.items()}}
        self._files = {name: files.enter_context((folder / name).open("wb")) for name in self._buffers}
        self.clear()

    def add(self, **columns: Sequence[Any]) -> None:
        for name, values in self._values.items():
            values.extend(columns[name])
            self._totals[name] += len(columns[name])
            self._starts[name].append(self._totals[name])
        self.rows += 1
        if self.rows % _FLUSH_ROWS == 0:
            self.flush()

    def clear(self) -> None:
        """Start again with no rows."""
        for name, buffer in self._buffers.items():
            self._files[name].seek(0)
            self._files[name].truncate()
            buffer[:] = array(buffer.typecode, [] if name in self._values else [0])
        self._hashes = {name: hashlib.sha256() for name in self._buffers}
        self._totals = dict.fromkeys(self._values, 0)
        self.rows = 0

    def flush(self) -> dict[str, Any]:
        """Write what is buffered, and describe each file so far."""
        for name, buffer in self._buffers.items():
            self._files[name].write(buffer)
            self._hashes[name].update(buffer)
            del buffer[:]
        return {
            name: {"type": buffer.typecode, "bytes": self._files[name].tell(), "sha256": self._hashes[name].hexdigest()}
            for name, buffer in self._buffers.items()
        }


class RowStore:
    """Reads what RowWriter wrote. It pickles as its path, so loader workers share the pages."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = read_json_object(folder / "manifest.json")
        self.facts: dict[str, Any] = manifest["facts"]
        self._rows: int = manifest["rows"]
        self._files: dict[str, Any] = manifest["files"]
        self._arrays = {name: _mapped(folder / name, file) for name, file in self._files.items()}

    def __reduce__(self) -> tuple[Any, ...]:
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
        return digest([self._files[name]["sha256"] for column in columns for name in (column, f"{column}.starts")])


def _mapped(path: Path, file: Mapping[str, Any]) -> np.ndarray:
    if path.stat().st_size != file["bytes"]:
        raise ValueError(f"{path} has changed")
    return np.asarray(np.memmap(path, file["type"], "r")) if file["bytes"] else np.empty(0, file["type"])


def cached_rows(key: Any, types: Mapping[str, str], build: Callable[[RowWriter], dict[str, Any]]) -> RowStore:
    """The rows stored under `key`. If there are none, one process runs `build` while the others wait.

    `types` gives each column's `array` type code. What `build` returns is kept as the store's `facts`.
    """
    # With this package's own code in the key, no upgrade can be served rows that older rules made.
    code = [file_digest(file) for file in sorted(Path(__file__).parent.parent.rglob("*.py"))]
    folder = cache_folder("data") / digest([FORMAT_VERSION, code, types, key])[:32]
    if store := _intact(folder):
        return store
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if store := _intact(folder):
                return store
            for leftover in (folder, *folder.parent.glob(f".{folder.name}.*{PARTIAL_SUFFIX}")):
                remove(leftover)
            with staged(folder) as partial, ExitStack() as files:
                partial.mkdir()
                writer = RowWriter(partial, types, files)
                facts = build(writer)
                manifest = {"format_version": FORMAT_VERSION, "rows": writer.rows, "files": writer.flush()}
                write_json(partial / "manifest.json", {**manifest, "facts": facts})
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache {folder.parent}: {error.strerror}. Set PADDLE_TRAINERS_CACHE to a folder "
            "that can be written."
        ) from error
    return RowStore(folder)


def _intact(folder: Path) -> RowStore | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        store = RowStore(folder)
        return store if len(store) else None
    return None
