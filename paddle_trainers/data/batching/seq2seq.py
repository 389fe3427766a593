"""Batches for an encoder-decoder: a source and a target, each padded by itself. Labels are not shifted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, Collator, as_array, padded, real_positions, visible
from paddle_trainers.errors import UserError

BATCH_KEYS = {"input_ids", "attention_mask", "decoder_input_ids", "labels"}


@dataclass(frozen=True)
class Seq2SeqCollator:
    """Pads the sources as `sources` does, and the labels with `label_fill`, to the longest or to `label_length`."""

    sources: Collator
    label_fill: int = IGNORE_INDEX
    label_length: int = 1

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        batch = self.sources([{"input_ids": row["input_ids"]} for row in rows])
        if "labels" in rows[0]:
            labels, multiple = [row["labels"] for row in rows], self.sources.multiple
            width = -(-max(self.label_length, *map(len, labels)) // multiple) * multiple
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
        return is_pad & np.pad(is_pad[:, :-1], [(0, 0), (1, 0)], constant_values=False) if self.pad_ends else is_pad

    def complete(self, batch: Mapping[str, Any], ignore_padding: bool) -> dict[str, Any]:
        """Any collator's batch with all of BATCH_KEYS, as arrays, and -100 for each label that is not trained."""
        given = {key: value for key, value in batch.items() if value is not None and key != "token_type_ids"}
        if "input_ids" not in given:
            raise UserError(f"A batch needs input_ids, and this one has: {', '.join(given)}. Check the collator.")
        ids = _matrix(given, "input_ids", None)
        mask = visible(given["attention_mask"]) if "attention_mask" in given else ~self.padding(ids)
        _require_shape("attention_mask", mask, ids.shape)
        if not mask.any(axis=1).all():
            raise UserError("A row has no source token, so the decoder has nothing to attend to. Remove the row.")
        labels = _matrix(given, "labels", len(ids)) if "labels" in given else np.full((len(ids), 1), IGNORE_INDEX)
        inputs = np.pad(labels[:, :-1], [(0, 0), (1, 0)], constant_values=self.start_id)
        if "decoder_input_ids" in given and "labels" in given:
            inputs = _require_shape("decoder_input_ids", _matrix(given, "decoder_input_ids", len(ids)), labels.shape)
        labels = np.where(self.padding(labels) & ignore_padding, IGNORE_INDEX, labels)
        if (seen := given.pop("decoder_attention_mask", None)) is not None:
            seen = _require_shape("decoder_attention_mask", visible(seen), labels.shape)
            if ignore_padding and not seen[real_positions({"labels": labels})].all():
                raise UserError(
                    "decoder_attention_mask hides a position up to a row's last label. Pad labels on the right."
                )
        inputs = np.where(inputs == IGNORE_INDEX, self.pad_id, inputs)
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "decoder_input_ids": inputs}
        return {**given, **arrays, "labels": labels}


def _matrix(batch: Mapping[str, Any], key: str, rows: int | None) -> np.ndarray:
    values = as_array(batch[key])
    if values.ndim != 2 or not values.size or rows not in (None, len(values)):
        raise UserError(f"{key} is {list(values.shape)}, and must be [{rows or 'rows'}, length]. Check the collator.")
    return values.astype(np.int64)


def _require_shape(key: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape != shape:
        raise UserError(f"{key} is {list(values.shape)}, and must be {list(shape)}. Check the collator.")
    return values
