"""Checking a batch's labels, and finding one's way among its sequences."""

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.errors import UserError


def has_label(labels: np.ndarray) -> np.ndarray:
    """Which sequences have a label: NaN marks its absence among floats, and -100 among integers."""
    missing = np.isnan(labels) if are_floats(labels) else labels == IGNORE_INDEX
    return ~missing.reshape(len(labels), -1).any(axis=1)


def are_floats(labels: np.ndarray) -> bool:
    return labels.dtype.kind == "f"


def require_labels(are_right: bool | np.bool_, rows: Sequences, form: str) -> None:
    """`form` completes "Labels must be ..."."""
    if not are_right:
        raise UserError(
            f"Labels must be {form}, and a batch has {rows.labels.dtype} labels of shape {list(rows.labels.shape)} "
            f"that begin {rows.labels.ravel()[:8].tolist()}. Check the dataset."
        )


def first_sequences(rows: Sequences) -> np.ndarray:
    """The index of each row's first sequence."""
    return rows.sizes.cumsum() - rows.sizes


def padded_runs(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Runs of these sizes as the rows of one array, padded with -100."""
    real = np.arange(sizes.max()) < sizes[:, None]
    result = np.full((*real.shape, *values.shape[1:]), IGNORE_INDEX, np.float32)
    result[real] = values
    return result
