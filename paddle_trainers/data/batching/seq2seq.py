"""Batches for an encoder-decoder: a source and a target, each padded by itself. Labels are not shifted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_trainers.data.batching.batches import (
    IGNORE_INDEX,
    Batch,
    Collator,
    TokenRow,
    as_array,
    check_token_rows,
    padded,
    real_positions,
    round_up,
    token_column,
    visible,
)
from paddle_trainers.errors import UserError

BATCH_KEYS = {"input_ids", "attention_mask", "decoder_input_ids", "labels"}


@dataclass(frozen=True)
class Seq2SeqCollator:
    """Pads the sources as `sources` does, and the labels with `label_fill`, to the longest or to `label_length`."""

    sources: Collator
    label_fill: int = IGNORE_INDEX
    label_length: int = 1

    def __call__(self, rows: Sequence[TokenRow]) -> dict[str, np.ndarray]:
        check_token_rows(rows)
        batch = self.sources([{"input_ids": row["input_ids"]} for row in rows])
        if "labels" in rows[0]:
            labels = token_column(rows, "labels")
            longest = max(len(row) for row in labels)
            width = round_up(max(longest, self.label_length), self.sources.multiple)
            batch["labels"] = padded(labels, self.label_fill, width)
        return batch


@dataclass(frozen=True)
class Seq2SeqTokens:
    """What the decoder starts with, what pads, and whether that is also the token that ends a text."""

    start_id: int
    pad_id: int
    pad_ends: bool

    def padding(self, ids: np.ndarray) -> np.ndarray:
        """Where `ids` are padding. If the same token ends a text, the first of a run of them is that end."""
        is_pad = ids == self.pad_id
        return is_pad & _shifted_right(is_pad, False) if self.pad_ends else is_pad

    def complete(self, batch: Batch, ignore_padding: bool) -> dict[str, Any]:
        """Any collator's batch with all of BATCH_KEYS, as arrays, and -100 for each label that is not trained."""
        given = {key: value for key, value in batch.items() if value is not None and key != "token_type_ids"}
        if "input_ids" not in given:
            raise UserError(f"A batch needs input_ids, and this one has: {', '.join(given)}. Check the collator.")
        ids = _matrix(given, "input_ids", None)
        mask = self._source_mask(given, ids)
        labels = _matrix(given, "labels", len(ids)) if "labels" in given else np.full((len(ids), 1), IGNORE_INDEX)
        decoder_ids = self._decoder_ids(given, labels)
        if ignore_padding:
            labels = np.where(self.padding(labels), IGNORE_INDEX, labels)
        if "decoder_attention_mask" in given:
            _check_decoder_mask(visible(given.pop("decoder_attention_mask")), labels, ignore_padding)
        return {
            **given,
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "decoder_input_ids": decoder_ids,
            "labels": labels,
        }

    def _source_mask(self, batch: Batch, ids: np.ndarray) -> np.ndarray:
        mask = visible(batch["attention_mask"]) if "attention_mask" in batch else ~self.padding(ids)
        _check_shape("attention_mask", mask, ids.shape)
        if not mask.any(axis=1).all():
            raise UserError("A row has no source token, so the decoder has nothing to attend to. Remove the row.")
        return mask

    def _decoder_ids(self, batch: Batch, labels: np.ndarray) -> np.ndarray:
        if "decoder_input_ids" in batch and "labels" in batch:
            ids = _matrix(batch, "decoder_input_ids", len(labels))
            _check_shape("decoder_input_ids", ids, labels.shape)
        else:
            ids = _shifted_right(labels, self.start_id)
        return np.where(ids == IGNORE_INDEX, self.pad_id, ids)


def _shifted_right(rows: np.ndarray, first: int) -> np.ndarray:
    return np.pad(rows[:, :-1], [(0, 0), (1, 0)], constant_values=first)


def _matrix(batch: Batch, key: str, rows: int | None) -> np.ndarray:
    values = as_array(batch[key])
    if values.ndim != 2 or not values.size or rows not in (None, len(values)):
        raise UserError(f"{key} is {list(values.shape)}, and must be [{rows or 'rows'}, length]. Check the collator.")
    return values.astype(np.int64)


def _check_shape(key: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise UserError(f"{key} is {list(values.shape)}, and must be {list(shape)}. Check the collator.")


def _check_decoder_mask(mask: np.ndarray, labels: np.ndarray, ignore_padding: bool) -> None:
    """The decoder runs with a causal mask alone, so a collator's own may hide only what follows the last label."""
    _check_shape("decoder_attention_mask", mask, labels.shape)
    if ignore_padding and not mask[real_positions({"labels": labels})].all():
        raise UserError("decoder_attention_mask hides a position up to a row's last label. Pad labels on the right.")
