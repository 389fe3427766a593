"""How a step talks to GitHub's runner.

The action's scripts need only Python's own library, so that they can report a broken installation too.
"""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ERROR_FILE = "error.txt"  # beside the folder of results, and so not uploaded


class GateError(Exception):
    """Says what is wrong, where, and how to fix it."""


def read_input(name: str) -> str:
    return os.environ.get(f"GATE_INPUT_{name.upper().replace('-', '_')}", "").strip()


def event_field(*keys: str) -> str:
    """A value of the event that started the workflow, as text. Empty if it has none."""
    value = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return "" if value is None else str(value)


def set_output(name: str, value: str) -> None:
    delimiter = uuid.uuid4().hex
    _append("GITHUB_OUTPUT", f"{name}<<{delimiter}\n{value}\n{delimiter}\n")


def add_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", f"{markdown}\n")


def annotate(level: str, message: str) -> None:
    """Shown in the log and on the check's page. `level` is notice, warning or error."""
    escaped = message.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    print(f"::{level} title=Performance gate::{escaped}", flush=True)


@contextmanager
def plain_output() -> Iterator[None]:
    """Within it, the runner takes no printed line for a command."""
    token = uuid.uuid4().hex
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"\n::{token}::", flush=True)


def _append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8", errors="replace") as file:
        file.write(text)
