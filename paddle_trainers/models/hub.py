"""From a model's name to a folder on this machine. Imports no Paddle.

A name on the Hugging Face Hub may end in a revision, as in `org/model@v1.0`. Without one it means the commit that is
in the cache, and only a model that is not there means the newest.
"""

import os
import re
from pathlib import Path

from paddle_trainers.errors import UserError, nearest

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def model_folder(name_or_path: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """A local folder as it is, or the cached download of the model of that name.

    With `weights=False` only the config and the tokenizer are fetched.
    """
    name, revision = split_revision(name_or_path)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"The model {name!r} is a file. Name the folder that holds config.json.")
    if not _HUB_NAME.fullmatch(name):
        raise UserError(
            f"The model folder {name!r} does not exist.{_nearest_folder(path)} Give a folder, or a Hugging Face name "
            "(org/model)."
        )

    from paddle_trainers.models.downloads import Repository  # slow to import, and a local folder does without it

    repository = Repository(name, _nearest_folder(path))
    is_in_local_folder = "/" in name and path.parent.is_dir()
    if is_in_local_folder and revision is None and repository.cached_commit() is None:
        raise UserError(
            f"The model folder {name!r} does not exist, though {path.parent}/ does.{_nearest_folder(path)} If you mean "
            f"the model of that name on the Hugging Face Hub, write {name}@main."
        )
    return repository.folder(revision, weights=weights)


def folder_at_hand(name_or_path: str) -> Path | None:
    """As `model_folder`, but None where that would have to download, or would refuse the name."""
    name, revision = split_revision(name_or_path)
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if not _HUB_NAME.fullmatch(name):
        return None

    from paddle_trainers.models.downloads import Repository

    return Repository(name).cached_folder(revision)


def split_revision(name_or_path: str | os.PathLike[str]) -> tuple[str, str | None]:
    whole = os.fspath(name_or_path)
    name, _, revision = whole.rpartition("@")
    if not name or not _REVISION.fullmatch(revision) or os.path.exists(os.path.expanduser(whole)):
        return whole, None
    return name, revision


def at_revision(name_or_path: str | os.PathLike[str], revision: str | None) -> str:
    """The name with this revision in the place of any that it has."""
    if revision is None:
        return os.fspath(name_or_path)
    if not _REVISION.fullmatch(revision):
        raise UserError(f"revision={revision!r} is not a branch, a tag or a commit. Correct it.")
    name, _ = split_revision(name_or_path)
    return f"{name}@{revision}"


def is_local(name_or_path: str | os.PathLike[str]) -> bool:
    name, _ = split_revision(name_or_path)
    return Path(name).expanduser().is_dir()


def is_hub_name(name_or_path: str) -> bool:
    """Whether it has the form of one."""
    name, _ = split_revision(name_or_path)
    return _HUB_NAME.fullmatch(name) is not None


def is_commit(revision: str | None) -> bool:
    return revision is not None and _COMMIT.fullmatch(revision) is not None


def commit_of(name_or_path: str | os.PathLike[str]) -> str | None:
    """The commit that a name on the Hub stands for; None for a local folder."""
    return None if is_local(name_or_path) else model_folder(name_or_path, weights=False).name


def _nearest_folder(path: Path) -> str:
    return nearest(str(path), [str(other) for other in path.parent.glob("*/")])
