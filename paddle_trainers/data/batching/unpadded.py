"""A batch without its padding: the rows' tokens laid end to end, as the fast path takes them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, ROW_ENDS, as_array, real_positions, visible

_UNDERSTOOD = {"input_ids", "labels", "attention_mask", "position_ids", "token_type_ids", ROW_ENDS}


class NotPackable(Exception):
    """The batch means more than causal attention within rows; the message says what."""


@dataclass(frozen=True)
class UnpaddedBatch:
    ids: np.ndarray
    positions: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of_prompts(cls, prompts: Sequence[Sequence[int]]) -> "UnpaddedBatch":
        ids = np.concatenate(prompts).astype(np.int64)
        positions = np.concatenate([np.arange(len(prompt)) for prompt in prompts])
        return cls(ids, positions, np.full_like(ids, IGNORE_INDEX), np.array([len(prompt) for prompt in prompts]))

    def groups(self, tokens: int) -> Iterator["UnpaddedBatch"]:
        """Runs of whole rows of about equal size, none above `tokens` unless one row is."""
        ends = np.cumsum(self.lengths)
        row, start = 0, 0
        while row < len(ends):
            left = ends[-1] - start
            even = start + left / -(-left // tokens)
            fitting = np.searchsorted(ends, start + tokens, side="right")
            stop = max(row + 1, min(int(fitting), int(np.searchsorted(ends, even)) + 1))
            part = slice(start, ends[stop - 1])
            yield UnpaddedBatch(self.ids[part], self.positions[part], self.labels[part], self.lengths[row:stop])
            row, start = stop, ends[stop - 1]


def _starts_from_mask(mask: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Where a [query, key] mask starts a new row; it must be causal blocks along its diagonal."""
    mask = mask.reshape(len(real), -1, *mask.shape[-2:])
    starts = np.zeros_like(real)
    for heads, kept, start in zip(mask, real, starts, strict=True):
        block = heads[:, kept]
        first = block[0][:, kept].sum(axis=1) == 1
        row = np.cumsum(first)
        expected = np.zeros_like(block[0])
        expected[:, kept] = np.tril(row[:, None] == row)
        if not (block == expected).all():
            raise NotPackable("an attention mask that is not causal within rows")
        start[kept] = first
    return starts


def unpad(batch: Mapping[str, Any]) -> UnpaddedBatch:
    """Drops a collated batch's padding, on either side, and splits the rows that were joined."""
    if extra := sorted(key for key in batch.keys() - _UNDERSTOOD if batch[key] is not None):
        raise NotPackable(f"the key {extra[0]!r}")
    ids, labels, real = as_array(batch["input_ids"]), as_array(batch["labels"]), real_positions(batch)
    if (labels[~real] != IGNORE_INDEX).any():
        raise NotPackable("labels on padding")
    steps = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    starts = np.cumsum(real, axis=1) == 1
    if batch.get(ROW_ENDS) is not None:
        ends = as_array(batch[ROW_ENDS])
        if ends.size != ids.size:
            raise NotPackable(f"{ROW_ENDS} with more than one number a position")
        starts[:, 1:] |= ends.reshape(ids.shape)[:, :-1] <= steps[:, 1:]
    elif batch.get("attention_mask") is not None and (mask := visible(batch["attention_mask"])).ndim > 2:
        starts = _starts_from_mask(mask, real)
    positions = (
        steps if batch.get("position_ids") is None else np.broadcast_to(as_array(batch["position_ids"]), ids.shape)
    )
    lengths = np.diff(np.flatnonzero(starts[real]), append=real.sum())
    ids, positions, labels = (array[real].astype(np.int64) for array in (ids, positions, labels))
    return UnpaddedBatch(ids, positions, labels, lengths)
