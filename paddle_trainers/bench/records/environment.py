"""Where a benchmark ran: machine, library versions and commit. Imports no Paddle."""

import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import paddle_trainers


def git(folder: Path, *arguments: str) -> str | None:
    """What a git command prints, or None if it fails or git is not installed."""
    try:
        done = subprocess.run(["git", "-C", str(folder), *arguments], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(done.stdout).rstrip("\n")


def describe_source() -> dict[str, Any]:
    """The commit of the working folder or, outside a repository, of the checkout that this package runs from."""
    checkout = Path(paddle_trainers.__file__).parent.parent
    for folder in [Path(), *([checkout] if (checkout / ".git").exists() else [])]:
        if commit := git(folder, "rev-parse", "HEAD"):
            changes = git(folder, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
            return {"commit": commit, "branch": git(folder, "branch", "--show-current") or None, "dirty": bool(changes)}
    return {"commit": None, "branch": None, "dirty": None}


def describe_versions() -> dict[str, str | None]:
    paddle = sys.modules.get("paddle")
    return {
        "paddle_trainers": paddle_trainers.__version__,
        "paddle": _installed("paddlepaddle-gpu") or _installed("paddlepaddle"),
        "paddle_commit": paddle.version.commit if paddle else None,
        "paddlenlp": _installed("paddlenlp"),
        "python": platform.python_version(),
    }


def describe_machine() -> dict[str, Any]:
    """The kind of machine. Its name is left out: CI runners of one kind are interchangeable."""
    paddle = sys.modules.get("paddle")
    return {
        "cpu": _cpu_model(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "gpu": paddle.device.cuda.get_device_name() if paddle and paddle.get_device().startswith("gpu") else None,
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _cpu_model() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0].splitlines()
    except OSError:
        lines = []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines give several generations of processor one name.
    return f"{fields['model name']} (family {fields.get('cpu family', '?')}, model {fields.get('model', '?')})"
