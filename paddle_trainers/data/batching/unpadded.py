"""A batch without its padding: the rows' tokens laid end to end, as the fast path takes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, ROW_ENDS, Batch, as_array, real_positions, visible
from paddle_trainers.data.batching.groups import offsets, split_by_tokens

_UNDERSTOOD = {"input_ids", "labels", "attention_mask", "position_ids", "token_type_ids", ROW_ENDS}


class NotPackable(Exception):
    """The batch means more than causal attention within rows; the message says what."""


@dataclass(frozen=True)
class UnpaddedBatch:
    """`ids`, `positions` and `labels` have an entry a token, and `lengths` one a row."""

    ids: np.ndarray
    positions: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of_prompts(cls, prompts: Sequence[Sequence[int]]) -> "UnpaddedBatch":
        ids = np.concatenate(prompts).astype(np.int64)
        positions = np.concatenate([np.arange(len(prompt)) for prompt in prompts])
        lengths = np.array([len(prompt) for prompt in prompts])
        return cls(ids, positions, np.full_like(ids, IGNORE_INDEX), lengths)

    def groups(self, tokens: int | None) -> Iterator["UnpaddedBatch"]:
        """Runs of whole rows of about equal size, none above `tokens` unless one row is."""
        starts = offsets(self.lengths)
        for rows in split_by_tokens(self.lengths, tokens):
            part = slice(starts[rows.start], starts[rows.stop])
            yield UnpaddedBatch(self.ids[part], self.positions[part], self.labels[part], self.lengths[rows])


def unpad(batch: Batch) -> UnpaddedBatch:
    """Drops a collated batch's padding, on either side, and splits the rows that were joined."""
    unknown = sorted(key for key in batch.keys() - _UNDERSTOOD if batch[key] is not None)
    if unknown:
        raise NotPackable(f"the key {unknown[0]!r}")
    ids = as_array(batch["input_ids"])
    labels = as_array(batch["labels"])
    real = real_positions(batch)
    if (labels[~real] != IGNORE_INDEX).any():
        raise NotPackable("labels on padding")
    starts = _row_starts(batch, real)
    positions = np.arange(ids.shape[1]) if batch.get("position_ids") is None else as_array(batch["position_ids"])
    return UnpaddedBatch(
        ids=ids[real].astype(np.int64),
        positions=np.broadcast_to(positions, ids.shape)[real].astype(np.int64),
        labels=labels[real].astype(np.int64),
        lengths=np.diff(np.flatnonzero(starts[real]), append=real.sum()),
    )


def _row_starts(batch: Batch, real: np.ndarray) -> np.ndarray:
    """Where a row begins: at the first real position, and wherever the batch says that two rows were joined."""
    starts = np.cumsum(real, axis=1) == 1
    if batch.get(ROW_ENDS) is not None:
        ends = as_array(batch[ROW_ENDS])
        if ends.size != real.size:
            raise NotPackable(f"{ROW_ENDS} with more than one number a position")
        starts[:, 1:] |= ends.reshape(real.shape)[:, :-1] <= np.arange(1, real.shape[1])
    elif batch.get("attention_mask") is not None:
        mask = visible(batch["attention_mask"])
        if mask.ndim > 2:
            return _starts_from_mask(mask, real)
    return starts


def _starts_from_mask(mask: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Where a [query, key] mask starts a new row; it must be causal blocks along its diagonal."""
    mask = mask.reshape(len(real), -1, *mask.shape[-2:])
    starts = np.zeros_like(real)
    for heads, kept, start in zip(mask, real, starts, strict=True):
        block = heads[:, kept]
        sees_only_itself = block[0][:, kept].sum(axis=1) == 1
        row_numbers = np.cumsum(sees_only_itself)
        expected = np.zeros_like(block[0])
        expected[:, kept] = np.tril(row_numbers[:, None] == row_numbers)
        if not (block == expected).all():
            raise NotPackable("an attention mask that is not causal within rows")
        start[kept] = sees_only_itself
    return starts
