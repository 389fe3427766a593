"""Writing files so that a reader sees the old version or the new one, never a part."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paddle_trainers.errors import UserError

PARTIAL_SUFFIX = ".partial"


def cache_folder(name: str) -> Path:
    """Where rebuildable files of one kind are kept: under $PADDLE_TRAINERS_CACHE, or the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle-trainers"
    return Path(os.environ.get("PADDLE_TRAINERS_CACHE") or default) / name


def sync(path: Path) -> None:
    """Flush a file, or a folder with all that it holds, to the disk."""
    if path.is_dir():
        for item in path.rglob("*"):
            sync_entry(item)
    sync_entry(path)


def sync_entry(path: Path) -> None:
    """Flush one file, or one folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def hidden_beside(target: Path) -> Path:
    """A new name for what is not yet, or no longer, `target`."""
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def discard(path: Path) -> None:
    """Deletes a file or a folder so that no part of it is ever seen under its name."""
    with writing(path):
        remove(path.rename(hidden_beside(path)))


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn the system's refusal to write `target` into an error for people."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error.strerror or error}. Files saved earlier are unchanged. "
            "Free some space or choose another folder, then run the command again."
        ) from error


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside `target`. The file or folder made there is synced and renamed to `target`."""
    partial = hidden_beside(target)
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            sync(partial)
            partial.replace(target)
            sync_entry(target.parent)
        finally:
            remove(partial)


def write_text(path: Path, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    """A JSON file that a program wrote, such as a model's config or a manifest."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore the file from its source.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object. Restore the file from its source.")
    return value
