"""Runs a command against another commit, from a temporary git worktree."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from paddle_trainers.bench.git import run_git
from paddle_trainers.bench.launch import base_tree_hook
from paddle_trainers.bench.launch.process import JobCommand
from paddle_trainers.errors import UserError

_COMPILED = ("__pycache__", ".pyc", ".so", ".pyd")


@dataclass(frozen=True)
class BaseTree:
    """The base's commit, checked out in `tree`, beside the candidate's `checkout`."""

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
        checkout_as_whole_path = rf"(?<![\w./-]){re.escape(str(self.checkout))}(?![\w.-])"
        command = re.sub(checkout_as_whole_path, lambda _: str(self.tree), command)
        return JobCommand(command, cwd, environment)

    def candidate_job(self, command: str) -> JobCommand:
        return JobCommand(command, environment={"PYTHONPATH": _python_path(self.checkout, self.checkout / "src")})


@contextmanager
def check_out_base(ref: str) -> Iterator[BaseTree]:
    """Check out `ref` of the working folder's repository, and remove the worktree afterwards."""
    top_level = run_git(Path(), "rev-parse", "--show-toplevel")
    if top_level is None:
        raise UserError("--base-ref needs git, and a working folder inside a repository. Run it from your checkout.")
    checkout = Path(top_level).resolve()
    commit = run_git(checkout, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    if commit is None:
        raise UserError(f"--base-ref {ref!r} is not a commit of {checkout}. Check the name, or fetch it first.")

    with tempfile.TemporaryDirectory(prefix="paddle-trainers-base-") as scratch:
        tree = Path(scratch).resolve() / "tree"
        hook_folder = Path(scratch) / "hook"
        command = ["git", "-C", top_level, "worktree", "add", "--detach", str(tree), commit]
        added = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if added.returncode != 0:
            raise UserError(f"git could not check out {ref!r}: {added.stderr.strip()}")
        try:
            _link_untracked(checkout, tree)
            hook_folder.mkdir()
            shutil.copy(base_tree_hook.__file__, hook_folder / "sitecustomize.py")
            yield BaseTree(commit, checkout, tree, hook_folder)
        finally:
            run_git(checkout, "worktree", "remove", "--force", str(tree))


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
        if link.parent.is_dir():
            link.symlink_to(checkout / name)
