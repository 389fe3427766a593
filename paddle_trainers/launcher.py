"""Undoes two things that Paddle's launcher does as it starts a rank. Imports no Paddle."""

import os
from pathlib import Path

from paddle_trainers.storage import read_json_object, write_json

# These may be too long for an environment, and Paddle then reads them from the launcher's copy.
_READ_FROM_THE_COPY = ("PADDLE_TRAINER_ENDPOINTS", "TRAINER_IP_PORT_LIST")


def tidy_after_launcher() -> None:
    """Does nothing in a process that the launcher has not started."""
    own_copy = os.environ.get("PADDLE_BACKUP_ENV_PATH")
    if own_copy:
        _restore_proxies()
        _remove_environment_copies(Path(own_copy))


def _restore_proxies() -> None:
    """Downloads and uploads need them, and ranks reach each other without HTTP."""
    for name in ("http_proxy", "https_proxy"):
        if f"{name}_original" in os.environ:
            os.environ.setdefault(name, os.environ[f"{name}_original"])


def _remove_environment_copies(own_copy: Path) -> None:
    """The launcher writes the whole environment, with its tokens and passwords, to three kinds of file."""
    variables = read_json_object(own_copy)
    write_json(own_copy, {name: variables[name] for name in _READ_FROM_THE_COPY if name in variables})
    log_dir = own_copy.parent
    for copy in [*log_dir.glob("envlog.[0-9]*"), *log_dir.glob(f"*.{os.environ.get('POD_NAME')}.log")]:
        copy.unlink(missing_ok=True)  # the machine's other ranks do the same
