"""The log-probabilities that a preference run's starting weights gave to its answers, and the file that keeps them."""

import hashlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from paddle_trainers.data.batching.answers import AnswerRow
from paddle_trainers.errors import UserError
from paddle_trainers.run_files import REFERENCE_FILE

FORMAT_VERSION = 1

# The log-probabilities of a row's two answers, by its `row_key`.
ReferenceLogProbs = dict[int, list[float]]


def row_key(row: AnswerRow) -> int:
    """It depends on the tokens alone, so a row is found in any order and any split. Files store it."""
    digest = hashlib.blake2b(digest_size=8)
    for answer in row:
        digest.update(np.concatenate([[len(answer.labels)], *answer]).astype("<i8").tobytes())
    return int.from_bytes(digest.digest(), "little")


def save_reference(log_probs: ReferenceLogProbs, folder: Path) -> None:
    keys = sorted(log_probs)
    np.savez(
        folder / REFERENCE_FILE,
        format_version=FORMAT_VERSION,
        keys=np.array(keys, np.uint64),
        log_probs=np.array([log_probs[key] for key in keys], np.float64),
    )


def load_reference(folder: Path) -> ReferenceLogProbs:
    """Empty if the folder has none."""
    path = folder / REFERENCE_FILE
    if not path.exists():
        return {}
    try:
        with np.load(path, allow_pickle=False) as stored:
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer paddle-trainers. Upgrade the package.")
            return dict(zip(stored["keys"].tolist(), stored["log_probs"].tolist(), strict=True))
    except (OSError, EOFError, ValueError, KeyError, BadZipFile) as error:
        raise UserError(f"{path} is damaged. Copy the folder again, or use a checkpoint.") from error
