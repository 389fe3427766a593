"""A language model's accuracy by whole sequences."""

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, Batch, as_array, real_positions
from paddle_trainers.data.batching.unpadded import NotPackable, unpad


def right_rows(batch: Batch, best: np.ndarray) -> np.ndarray:
    """For each row that has a label, whether all its labels were predicted. Joined rows count one by one.

    `best` has the likeliest token at each labelled position, or else at each real one.
    """
    real = real_positions(batch)
    try:
        lengths = unpad(batch).lengths
    except NotPackable:
        lengths = real.sum(axis=1)
    labels = as_array(batch["labels"])[real]
    counted = labels != IGNORE_INDEX
    predicted = best[counted] if len(best) == len(labels) else best
    wrong = predicted != labels[counted]
    rows = np.repeat(np.arange(len(lengths)), lengths)[counted]
    return ~np.isin(np.unique(rows), rows[wrong])
