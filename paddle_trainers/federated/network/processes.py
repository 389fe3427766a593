"""Runs Flower's programs, and tells why one has failed."""

import json
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from paddle_trainers.console import printable
from paddle_trainers.errors import UserError
from paddle_trainers.federated.network.app_dir import AppDir

SUPERLINK_NAME = "link"  # in the config of the `flwr` command
_STOP_SECONDS = 3
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_QUOTED_LINES = 3


@contextmanager
def running_service(command: list[str], app_dir: AppDir, log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs a SuperLink or a SuperNode, and ends it with all that it has started."""
    with log.open("ab") as out:
        service = subprocess.Popen(command, env=app_dir.environment(), stdin=subprocess.DEVNULL, stdout=out, stderr=out)
    try:
        yield service
    finally:
        descendants = []
        with suppress(psutil.NoSuchProcess):
            descendants = psutil.Process(service.pid).children(recursive=True)
        service.terminate()
        with suppress(subprocess.TimeoutExpired):
            service.wait(_STOP_SECONDS)
        service.kill()
        service.wait()
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()


def run_flwr(arguments: list[str], app_dir: AppDir, purpose: str) -> dict[str, Any]:
    """What the `flwr` command answers. `purpose` completes "Flower could not"."""
    command = ["flwr", *arguments, SUPERLINK_NAME, "--format", "json"]
    finished = subprocess.run(command, env=app_dir.environment(), capture_output=True, text=True)
    try:
        result = json.loads(finished.stdout)
    except ValueError:
        result = {"error-message": (finished.stdout + finished.stderr)[-500:]}
    if not result.get("success"):
        raise UserError(f"Flower could not {purpose}: {str(result.get('error-message')).strip()}")
    return result


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def quote_log(log: Path) -> str:
    """Flower's last error, or else the end of its log."""
    tail = log.read_bytes()[-20_000:].decode("utf-8", "replace")
    plain_lines = _COLOUR_CODE.sub("", tail).splitlines()
    lines = [printable(line.strip())[:300] for line in plain_lines if line.strip()]
    errors = [number for number, line in enumerate(lines) if line.startswith("ERROR")]
    start = errors[-1] if errors else -_QUOTED_LINES
    quoted = lines[start:][:_QUOTED_LINES]
    return f"{log} says: {' '.join(quoted)}"
