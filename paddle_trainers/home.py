"""For a home folder that cannot be written, as in many containers and clusters."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paddle_trainers.errors import UserError
from paddle_trainers.storage import cache_folder


def is_writable(folder: Path) -> bool:
    """Whether files can be made in `folder`, which need not exist yet."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.exists(place))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def needs_stand_in(folder: Path) -> bool:
    """Whether what a library keeps in `folder` has to go under $PADDLE_TRAINERS_CACHE."""
    return bool(os.environ.get("PADDLE_TRAINERS_CACHE")) and not is_writable(folder)


@contextmanager
def writable_home() -> Iterator[None]:
    """For importing Paddle, PaddleNLP and VisualDL, which make folders in the home folder as they load.

    Afterwards HOME is the user's again, since credentials and paths with ~ are looked up there.
    """
    home = Path.home()
    if needs_stand_in(home) or needs_stand_in(home / ".cache"):
        os.environ["HOME"] = str(cache_folder("home").absolute())
    try:
        yield
    except OSError as error:
        if not error.filename or not Path(error.filename).is_relative_to(Path.home()):
            raise
        raise UserError(
            f"Cannot write {error.filename}, which Paddle's libraries need: {error.strerror}. Set "
            "PADDLE_TRAINERS_CACHE to a folder that can be written, and that is used in place of the home folder."
        ) from error
    finally:
        if Path.home() != home:
            os.environ["HOME"] = str(home)
