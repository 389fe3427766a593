"""Scratch git repositories, in the working folder."""

import subprocess
from pathlib import Path


def git(*arguments: str) -> str:
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()


def commit(name: str, text: str) -> str:
    """Commits one file, and returns the commit."""
    Path(name).write_text(text)
    git("add", name)
    git("commit", "--allow-empty", "-m", f"Write {name}")
    return git("rev-parse", "HEAD")
