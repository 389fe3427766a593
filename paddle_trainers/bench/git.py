"""Asks git about a repository."""

import os
import subprocess
from pathlib import Path


def run_git(folder: Path, *arguments: str) -> str | None:
    """What a git command prints, or None if it fails or git is not installed."""
    try:
        completed = subprocess.run(["git", "-C", str(folder), *arguments], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(completed.stdout).rstrip("\n")
