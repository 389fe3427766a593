"""Runs a command against another commit, from a temporary git worktree."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from paddle_trainers.bench.git import find_checkout, find_commit, run_git, short
from paddle_trainers.bench.launch import base_tree_hook
from paddle_trainers.bench.launch.process import JobCommand
from paddle_trainers.errors import UserError
from paddle_trainers.storage import remove

_COMPILED = ("__pycache__", ".pyc", ".so", ".pyd")
_SCRATCH_PREFIX = "paddle-trainers-base-"
_LOCK_NAME = "in-use.lock"
# /a/b, ~/a, $NAME/a or ${NAME}/a. The shell sets $PWD by itself.
_PATH_IN_COMMAND = r"(?:(?=/)|~|\$(?!PWD\b)\w+|\$\{(?!PWD\})\w+\})(?:/[\w.-]+)*"


@dataclass(frozen=True)
class BaseTree:
    """A commit, checked out in `tree`, beside the user's `checkout`."""

    commit: str
    checkout: Path
    tree: Path
    hook_folder: Path  # holds base_tree_hook.py as sitecustomize.py

    def base_job(self, command: str) -> JobCommand:
        """The command's working folder, paths and imports lead into the tree in place of the checkout."""
        cwd = self.tree / Path.cwd().resolve().relative_to(self.checkout)
        cwd.mkdir(parents=True, exist_ok=True)
        environment = {
            "PYTHONPATH": _python_path(self.hook_folder, self.tree, self.tree / "src"),
            base_tree_hook.CHECKOUT_VARIABLE: str(self.checkout),
            base_tree_hook.TREE_VARIABLE: str(self.tree),
        }
        checkout = rf"{re.escape(str(self.checkout))}(?![\w.-])"  # which may hold any character
        command = re.sub(rf"(?<![\w./-])(?:{checkout}|{_PATH_IN_COMMAND})", self._lead_into_tree, command)
        return JobCommand(command, cwd, environment)

    def _lead_into_tree(self, written: re.Match[str]) -> str:
        """A path stays as it is unless it leads into the checkout, be that through a variable or a link."""
        path = Path(os.path.expanduser(os.path.expandvars(written[0])))
        if not path.is_absolute():
            return written[0]
        for folder in (*reversed(path.parents), path):
            if os.path.realpath(folder) == str(self.checkout):
                rest = str(path.relative_to(folder))
                return str(self.tree / rest) if shlex.quote(rest) == rest else written[0]
        return written[0]

    def candidate_job(self, command: str) -> JobCommand:
        return JobCommand(command, environment={"PYTHONPATH": _python_path(self.checkout, self.checkout / "src")})


@contextmanager
def check_out_base(ref: str) -> Iterator[BaseTree]:
    """Check out `ref` of the working folder's repository, and remove the worktree afterwards."""
    checkout = find_checkout("--base-ref")
    with check_out(checkout, find_commit(checkout, ref, "--base-ref")) as tree:
        yield tree


@contextmanager
def check_out(checkout: Path, commit: str) -> Iterator[BaseTree]:
    """A temporary worktree. The files and the index of `checkout` stay as they are."""
    _remove_abandoned_trees(checkout)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX) as scratch, FileLock(Path(scratch) / _LOCK_NAME):
        tree = Path(scratch).resolve() / "tree"
        hook_folder = Path(scratch) / "hook"
        try:
            _add_tree(checkout, tree, commit)
            _link_untracked(checkout, tree)
            hook_folder.mkdir()
            shutil.copy(base_tree_hook.__file__, hook_folder / "sitecustomize.py")
            yield BaseTree(commit, checkout, tree, hook_folder)
        finally:
            _remove_tree(checkout, tree)


def _add_tree(checkout: Path, tree: Path, commit: str) -> None:
    # Git tells a hook where the user's index is, and would fill that one with the other commit.
    environment = {name: value for name, value in os.environ.items() if name != "GIT_INDEX_FILE"}
    command = ["git", "-C", str(checkout), "worktree", "add", "--detach", str(tree), commit]
    added = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if added.returncode != 0:
        raise UserError(f"git could not check out {short(commit)}: {added.stderr.strip()}")


def _remove_tree(checkout: Path, tree: Path) -> None:
    run_git(checkout, "worktree", "remove", "--force", "--force", str(tree))  # twice, for one that is half made


def _remove_abandoned_trees(checkout: Path) -> None:
    """Those of a command that was killed. One that still runs holds its lock."""
    for line in (run_git(checkout, "worktree", "list", "--porcelain") or "").splitlines():
        tree = Path(line.removeprefix("worktree "))
        lock = tree.parent / _LOCK_NAME
        if not tree.parent.name.startswith(_SCRATCH_PREFIX) or not os.path.isfile(lock):
            continue
        with suppress(OSError), FileLock(lock, blocking=False):  # its Timeout is an OSError
            _remove_tree(checkout, tree)
            remove(tree.parent)


def _python_path(*folders: Path) -> str:
    """The folders come first, so that a copy installed with pip does not stand in for them."""
    entries = [str(folder) for folder in folders if folder.is_dir()]
    inherited = os.environ.get("PYTHONPATH")
    if inherited:
        entries.append(inherited)
    return os.pathsep.join(entries)


def _link_untracked(checkout: Path, tree: Path) -> None:
    """Give the tree the data, models and environments that git does not track, but none of the compiled code."""
    untracked = run_git(checkout, "ls-files", "--others", "--directory", "-z") or ""
    for name in untracked.split("\0"):
        link = tree / name
        if not name or link.name.endswith(_COMPILED) or os.path.lexists(link):
            continue
        if not link.parent.resolve().is_relative_to(tree):
            continue
        with suppress(FileExistsError, NotADirectoryError):  # that commit has a file where the folder is now
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(checkout / name)
