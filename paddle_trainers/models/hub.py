"""From a model's name to a folder on this machine. Imports no Paddle."""

import os
import re
from pathlib import Path

from paddle_trainers.errors import UserError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = ["*.json", "*.model", "*.jinja", "merges.txt", "vocab.txt"]
_WEIGHT_FILES = ["model*.safetensors", "adapter*.safetensors", "fusion-*.safetensors", "head-*.safetensors"]
# Of the subfolders only numbered ones count: sentence-transformers keeps its pooling in 1_Pooling.
_OTHER_SUBFOLDERS = "[!0-9]*/*"


def model_folder(name_or_path: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """A local folder as it is, or a download of the Hugging Face model of that name (cached, so it works offline).

    With `weights=False` only the config and the tokenizer are fetched.
    """
    name = os.fspath(name_or_path)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"The model {name!r} is a file. Name the folder that holds config.json.")
    if not _HUB_NAME.fullmatch(name):
        raise UserError(f"The model folder {name!r} does not exist. Give a folder, or a Hugging Face name (org/model).")
    return _download(name, _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES)


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and a local folder does without it

    try:
        folder = snapshot_download(
            name, allow_patterns=patterns, ignore_patterns=_OTHER_SUBFOLDERS, tqdm_class=_bar_class()
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The model {name!r} is not a folder here, and could not be fetched from the Hugging Face Hub ({reason}). "
            "Check the name and the network; a gated model needs HF_TOKEN."
        ) from error
    return Path(folder)


def _bar_class() -> type:
    from tqdm import tqdm

    class TerminalBar(tqdm):
        """Shown on a terminal only, and not for files that are already cached."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "disable": None, "delay": 1, "leave": False})

    return TerminalBar
