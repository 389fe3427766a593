"""A history file: JSON Lines, only ever appended to.

Each line stands alone and has its own id and time. So the order of lines means nothing, a line that is there twice
counts once, and keeping both sides is always the right way to merge two versions.
"""

import fcntl
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from paddle_trainers.bench.history.entries import FORMAT_VERSION, Entry
from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError
from paddle_trainers.storage import writing

_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])
_LINE_START = f'{{"format_version":{FORMAT_VERSION},"kind":'.encode()
_MAX_LINES_NAMED = 5


def read_history(path: Path) -> list[Entry]:
    """The entries, oldest first."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            content = file.read()
    except OSError as error:
        raise UserError(
            f"Cannot read the history {path}: {error.strerror}. Name a file that `bench record --history` writes."
        ) from error
    return _parse(path, content)


def append_entries(path: Path, entries: Sequence[Entry]) -> list[Entry]:
    """Add those that the file lacks, and return them. The lock is on the file itself, so none is left beside it."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            content = file.read()
            known = {entry.id for entry in _parse(path, content)}
            added = {entry.id: entry for entry in entries if entry.id not in known}
            if added and content and not content.endswith(b"\n"):
                file.write(b"\n")  # or the cut line would take the next one with it
            file.writelines(_line(entry) for entry in added.values())
            file.flush()
            os.fsync(file.fileno())
    return list(added.values())


def _line(entry: Entry) -> bytes:
    fields = entry.model_dump(mode="json", exclude_none=True)
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _parse(path: Path, content: bytes) -> list[Entry]:
    entries: dict[str, Entry] = {}
    damaged = {}
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        entry = _parse_line(path, number, line)
        if entry is None:
            damaged[number] = line
        else:
            entries.setdefault(entry.id, entry)

    if not entries and not all(_LINE_START.startswith(line[: len(_LINE_START)]) for line in damaged.values()):
        raise UserError(f"{path} is not a history. Name a file that `bench record --history` wrote, or a new one.")
    if damaged:
        numbers = ", ".join(str(number) for number in list(damaged)[:_MAX_LINES_NAMED])
        more = ", ..." if len(damaged) > _MAX_LINES_NAMED else ""
        notice(f"{printable(str(path))}: left out what is cut or damaged, and can be deleted: line {numbers}{more}.")
    return sorted(entries.values(), key=lambda entry: entry.time)


def _parse_line(path: Path, number: int, line: bytes) -> Entry | None:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path}, line {number}, has format {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade paddle-trainers."
        )
    try:
        return _ENTRY.validate_python(fields)
    except ValueError:
        return None
