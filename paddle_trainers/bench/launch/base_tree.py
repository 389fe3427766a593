"""Runs a command against another commit, from a temporary git worktree."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paddle_trainers.bench.launch.process import Job
from paddle_trainers.bench.records.environment import git
from paddle_trainers.errors import UserError

_BUILT = ("__pycache__", ".pyc", ".so", ".pyd")


@contextmanager
def jobs_across_commits(ref: str, base: str, candidate: str) -> Iterator[tuple[Job, Job, str]]:
    """Yield the base job at `ref`, the candidate job in this checkout, and the base's commit."""
    top = git(Path(), "rev-parse", "--show-toplevel")
    if top is None:
        raise UserError("--base-ref needs git, and a working folder inside a repository. Run it from your checkout.")
    checkout = Path(top).resolve()
    commit = git(checkout, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    if commit is None:
        raise UserError(f"--base-ref {ref!r} is not a commit of {checkout}. Check the name, or fetch it first.")
    with tempfile.TemporaryDirectory(prefix="paddle-trainers-base-") as scratch:
        tree, hook = Path(scratch).resolve() / "tree", Path(scratch) / "hook"
        command = ["git", "-C", top, "worktree", "add", "--detach", str(tree), commit]
        if (added := subprocess.run(command, capture_output=True, text=True, errors="replace")).returncode:
            raise UserError(f"git could not check out {ref!r}: {added.stderr.strip()}")
        try:
            _link_untracked(checkout, tree)
            hook.mkdir()
            shutil.copy(Path(__file__).with_name("base_tree_hook.py"), hook / "sitecustomize.py")
            cwd = tree / Path.cwd().resolve().relative_to(checkout)
            cwd.mkdir(parents=True, exist_ok=True)
            environment = {
                "PYTHONPATH": _python_path(hook, tree, tree / "src"),
                "PADDLE_TRAINERS_CHECKOUT": str(checkout),
                "PADDLE_TRAINERS_BASE_TREE": str(tree),
            }
            moved = re.sub(rf"(?<![\w./-]){re.escape(str(checkout))}(?![\w.-])", lambda _: str(tree), base)
            here = {"PYTHONPATH": _python_path(checkout, checkout / "src")}
            yield Job(moved, cwd, environment), Job(candidate, None, here), commit
        finally:
            git(checkout, "worktree", "remove", "--force", str(tree))


def _python_path(*folders: Path) -> str:
    """The tree comes first, so that a copy installed with pip does not stand in for it."""
    inherited = os.environ.get("PYTHONPATH")
    return os.pathsep.join([*(str(folder) for folder in folders if folder.is_dir()), *filter(None, [inherited])])


def _link_untracked(checkout: Path, tree: Path) -> None:
    """Give the tree the data, models and environments that git does not track, but none of the compiled code."""
    for name in (git(checkout, "ls-files", "--others", "--directory", "-z") or "").split("\0"):
        link = tree / name
        if not name or link.name.endswith(_BUILT) or os.path.lexists(link):
            continue
        if link.parent.is_dir():
            link.symlink_to(checkout / name)
