"""Asks git about a repository."""

import os
import subprocess
from pathlib import Path

from paddle_trainers.errors import UserError


def run_git(folder: Path, *arguments: str) -> str | None:
    """What a git command prints, or None if it fails or git is not installed."""
    try:
        completed = subprocess.run(["git", "-C", str(folder), *arguments], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(completed.stdout).rstrip("\n")


def short(commit: str) -> str:
    return commit[:9]


def find_checkout(needed_by: str) -> Path:
    """The top folder of the repository that the working folder is in."""
    top_level = run_git(Path(), "rev-parse", "--show-toplevel")
    if top_level is None:
        raise UserError(f"{needed_by} needs git, and a working folder inside a repository. Run it from your checkout.")
    return Path(top_level).resolve()


def commit_of(folder: Path, ref: str) -> str | None:
    return run_git(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")


def has_edits(folder: Path) -> bool:
    """Whether a tracked file differs from the commit."""
    return bool(run_git(folder, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))


def find_commit(checkout: Path, ref: str, given_as: str) -> str:
    commit = commit_of(checkout, ref)
    if commit is None:
        raise UserError(f"{given_as} {ref!r} is not a commit of {checkout}. Check the name, or fetch it first.")
    return commit


def describe_commit(folder: Path, commit: str) -> str:
    subject = run_git(folder, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")
    return f"{short(commit)} ({subject})"


def parents_of(folder: Path, commit: str) -> list[str]:
    return (run_git(folder, "rev-parse", f"{commit}^@") or "").split()


def first_parents(folder: Path, commit: str, count: int) -> list[tuple[str, str]]:
    """The commit and those before it, each with its tree. Empty if the repository does not have it."""
    options = ["--first-parent", "--no-show-signature", "--format=%H %T", f"--max-count={count}"]
    names = (run_git(folder, "log", *options, "--end-of-options", commit, "--") or "").split()
    return list(zip(names[::2], names[1::2], strict=True))


def commits_between(folder: Path, old: str, new: str) -> list[str]:
    """One line of descent from `old` to `new`, with both, by first parents where those lead to `old`.

    Empty unless `old` is an ancestor of `new`.
    """
    listed = run_git(folder, "rev-list", "--ancestry-path", "--parents", f"{old}..{new}", "--") or ""
    parents = {commit: others for commit, *others in map(str.split, listed.splitlines())}
    if new not in parents:
        return []
    line = [new]
    while line[-1] != old:
        line.append(next(parent for parent in parents[line[-1]] if parent == old or parent in parents))
    return line[::-1]
