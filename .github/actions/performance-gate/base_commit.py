"""Finds the commit to compare with, and fetches it if the checkout lacks it."""

import subprocess

from runner import GateError, event_field, read_input


def find_base() -> str:
    if _git("rev-parse", "HEAD") is None:
        raise GateError("working-directory is not in a git repository. Run actions/checkout before this action.")
    ref = read_input("base-ref") or _base_of_event()
    if not ref:
        raise GateError("This event has no base commit to compare with. Set the input base-ref, such as to main.")
    commit = _commit_of(ref) or _commit_of(f"origin/{ref}") or _fetch(ref)
    if commit is None:
        raise GateError(
            f"The base {ref!r} is not in the checkout, and cannot be fetched. Check base-ref, or give "
            "actions/checkout `fetch-depth: 0`."
        )
    return commit


def is_new_since(commit: str, path: str) -> bool:
    """Whether git tracks the file now, and did not at that commit."""
    name = (_git("ls-files", "--full-name", "-z", "--", path) or "").rstrip("\0")
    if not name:
        return False
    return _git("cat-file", "-e", f"{commit}:{name}") is None


def _base_of_event() -> str:
    """A pull request is checked out merged into its branch's tip, which may be newer than the base that it names."""
    header = (_git("cat-file", "commit", "HEAD") or "").partition("\n\n")[0]
    parents = [line.removeprefix("parent ") for line in header.splitlines() if line.startswith("parent ")]
    if len(parents) == 2 and parents[1] == event_field("pull_request", "head", "sha"):
        return parents[0]
    ref = event_field("pull_request", "base", "sha") or event_field("merge_group", "base_sha") or event_field("before")
    return ref if ref.strip("0") else ""  # the first push of a branch has only zeros


def _fetch(ref: str) -> str | None:
    depth = ["--depth=1"] if _git("rev-parse", "--is-shallow-repository") == "true" else []
    fetched = _git("fetch", "--no-tags", *depth, "--", "origin", ref.removeprefix("origin/"))
    return None if fetched is None else _commit_of("FETCH_HEAD")


def _commit_of(ref: str) -> str | None:
    return _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")


def _git(*arguments: str) -> str | None:
    """What it prints, or None if it fails."""
    done = subprocess.run(
        ["git", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="surrogateescape"
    )
    return done.stdout.strip() if done.returncode == 0 else None
