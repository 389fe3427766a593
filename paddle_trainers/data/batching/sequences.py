"""Batches of rows whose labels belong to a sequence, not a token. A row may be several sequences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, Collator, as_array, padded
from paddle_trainers.errors import UserError

SIZES = "row_sizes"  # how many sequences each row has
_INPUTS = ("input_ids", "token_type_ids", "attention_mask")
USUAL_LABELS = ("labels", "start_positions", "end_positions")


@dataclass(frozen=True)
class TaskCollator(Collator):
    """A row's `input_ids` is one sequence or a list of them. One number as the label of a list is a float for each."""

    label_names: Sequence[str] = USUAL_LABELS
    token_labels: Sequence[str] = ()  # those of them that have a label for each token

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        nested = len(rows[0]["input_ids"]) and np.ndim(rows[0]["input_ids"][0]) > 0

        def column(key: str) -> list[Any]:
            return [part for row in rows for part in (row[key] if nested else [row[key]])]

        batch = super().__call__([{"input_ids": ids} for ids in column("input_ids")])
        width = batch["input_ids"].shape[1]
        batch |= {key: padded(column(key), 0, width) for key in ("token_type_ids", "attention_mask") if key in rows[0]}
        batch[SIZES] = np.array([len(row["input_ids"]) if nested else 1 for row in rows])
        for key in (key for key in self.label_names if key in rows[0]):
            if key in self.token_labels:
                if [np.shape(tags) for tags in column(key)] != [np.shape(ids) for ids in column("input_ids")]:
                    raise UserError(f"A row's {key} must have a label for each of its input_ids, or -100.")
                batch[key] = padded(column(key), IGNORE_INDEX, width)
            elif nested and np.ndim(rows[0][key]) == 0:
                batch[key] = np.repeat([float(row[key]) for row in rows], batch[SIZES])
            else:
                batch[key] = np.array(column(key))
        return batch


def _flattened(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From [rows, choices, length], as transformers' collators for multiple choice give it."""
    rows, choices, _ = arrays["input_ids"].shape
    flat = {key: x.reshape(-1, x.shape[-1]) if key in _INPUTS else x.repeat(choices) for key, x in arrays.items()}
    return {**flat, SIZES: np.full(rows, choices)}


def _token_labels(labels: np.ndarray | None, real: np.ndarray) -> np.ndarray:
    """Each sequence's, moved to the left of any padding."""
    labels = np.full(real.shape, IGNORE_INDEX) if labels is None else labels
    if labels.shape != real.shape or labels.dtype.kind not in "iu":
        raise UserError(f"Tags must be integers of shape {list(real.shape)}, as input_ids is. Check the collator.")
    return padded([row[kept] for row, kept in zip(labels, real, strict=True)], IGNORE_INDEX)


@dataclass(frozen=True)
class Sequences:
    """A batch without its padding. `lengths` and `labels` have an entry a sequence, and `sizes` one a row."""

    ids: np.ndarray
    types: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(
        cls,
        batch: Mapping[str, Any],
        pad_id: int | None,
        label_names: Sequence[str] = ("labels",),
        others: Sequence[str] = (),
        per_token: bool = False,
    ) -> "Sequences":
        """Without a mask, `pad_id` marks the padding. `others` are label fields that other heads read."""
        arrays = {key: as_array(value) for key, value in batch.items() if value is not None}
        understood = list(dict.fromkeys((*_INPUTS, SIZES, *label_names, *others)))
        if "input_ids" not in arrays or arrays.keys() - understood:
            raise UserError(
                f"A batch needs input_ids and may have {', '.join(understood[1:])}. This one has: "
                f"{', '.join(arrays)}. Check the collator, and the heads' label_names."
            )
        arrays = _flattened(arrays) if arrays["input_ids"].ndim == 3 else arrays
        ids = arrays["input_ids"].astype(np.int64)
        real = arrays.get("attention_mask", ids != pad_id).astype(bool)
        types, sizes = arrays.get("token_type_ids", 0 * ids).astype(np.int64), arrays.get(SIZES, np.ones(len(ids), int))
        given = [arrays[name] for name in label_names] if arrays.keys() >= set(label_names) else []
        labels = np.column_stack(given) if given[1:] else given[0] if given else np.full(len(ids), IGNORE_INDEX)
        shapes_agree = ids.ndim == 2 and ids.shape == real.shape == types.shape
        if not (shapes_agree and labels.shape[:1] == ids.shape[:1] == (sizes.sum(),) and real.any(axis=1).all()):
            raise UserError(
                f"A batch has the shapes { {key: list(x.shape) for key, x in arrays.items()} }. The token fields must "
                "all be [sequences, length], and each sequence needs a token and an entry in labels."
            )
        if labels.dtype.kind not in "biuf":
            raise UserError("A batch's labels must be numbers. Give each class as its place in the model's labels.")
        labels = _token_labels(labels if given else None, real) if per_token else labels
        return cls(ids[real], types[real], real.sum(axis=1), labels, sizes)

    @classmethod
    def joined(cls, parts: Sequence["Sequences"]) -> "Sequences":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    @property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.ids)) - np.repeat(self.lengths.cumsum() - self.lengths, self.lengths)

    @property
    def row_numbers(self) -> np.ndarray:
        """Each sequence's row."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def by_row(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, self.sizes.cumsum()[:-1])

    def by_sequence(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, self.lengths.cumsum()[:-1])

    def groups(self, tokens: int) -> Iterator["Sequences"]:
        """Runs of whole rows, each of about `tokens` tokens or of one row."""
        sequences = np.concatenate([[0], self.sizes.cumsum()])
        starts = np.concatenate([[0], self.lengths.cumsum()])[sequences]
        even = starts[-1] / -(-starts[-1] // tokens)
        rows = np.flatnonzero(np.diff((starts[:-1] + starts[1:]) / 2 // even, prepend=-1, append=np.inf))
        for first, last in zip(rows[:-1], rows[1:], strict=True):
            part, own = slice(starts[first], starts[last]), slice(sequences[first], sequences[last])
            yield Sequences(
                self.ids[part], self.types[part], self.lengths[own], self.labels[own], self.sizes[first:last]
            )
