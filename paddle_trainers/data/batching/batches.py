"""Token rows as padded batches, in PaddleNLP's keys. Labels are already shifted: position t holds token t + 1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

IGNORE_INDEX = -100
ROW_ENDS = "attn_mask_startend_row_indices"  # for each position of joined rows, where its own row ends


def as_array(value: Any) -> np.ndarray:
    """A tensor, an array or nested lists, as an array."""
    return value.numpy() if hasattr(value, "numpy") else np.asarray(value)


def padded(rows: Sequence[Any], fill: int, width: int | None = None, *, left: bool = False) -> np.ndarray:
    width = max(map(len, rows)) if width is None else width
    result = np.full((len(rows), width), fill, dtype=np.int64)
    for target, row in zip(result, rows, strict=True):
        start = width - len(row) if left else 0
        target[start : start + len(row)] = row
    return result


def real_positions(batch: Mapping[str, Any]) -> np.ndarray:
    """Which positions are not padding, as booleans [rows, length].

    Without a mask, whatever follows a row's last label is padding, since it cannot change the loss.
    """
    if batch.get("attention_mask") is not None:
        mask = visible(batch["attention_mask"])
        return (
            mask if mask.ndim == 2 else mask.diagonal(axis1=-2, axis2=-1).reshape(len(mask), -1, mask.shape[-1])[:, 0]
        )
    labelled = as_array(batch["labels"]) != IGNORE_INDEX
    return np.logical_or.accumulate(labelled[:, ::-1], axis=1)[:, ::-1]


def visible(mask: Any) -> np.ndarray:
    """A mask as booleans, whether it holds ones and zeros or is to be added to the scores."""
    mask = as_array(mask)
    return mask > -1 if mask.dtype.kind == "f" and mask.min() < 0 else mask.astype(bool)


def dense_mask(row_ends: np.ndarray) -> np.ndarray:
    """The mask [rows, 1, query, key] that keeps joined rows apart."""
    steps = np.arange(row_ends.shape[-1])
    return (steps <= steps[:, None]) & (steps[:, None] < row_ends.reshape(-1, 1, 1, len(steps)))


@dataclass(frozen=True)
class Collator:
    """Pads on the right, to the longest row or to `length`, rounded up to `multiple`."""

    pad_id: int
    length: int | None = None
    multiple: int = 1

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        lengths = np.array([len(row["input_ids"]) for row in rows])
        width = -(-max(lengths.max(), self.length or 1) // self.multiple) * self.multiple
        fills = {"input_ids": self.pad_id, "labels": IGNORE_INDEX, "position_ids": 0, ROW_ENDS: width}
        batch = {key: padded([row[key] for row in rows], fill, width) for key, fill in fills.items() if key in rows[0]}
        batch["attention_mask"] = (np.arange(width) < lengths[:, None]).astype(np.int64)
        return batch
