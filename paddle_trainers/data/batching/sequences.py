"""Batches of rows whose labels belong to a sequence, not a token. A row may be several sequences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_trainers.data.batching.batches import (
    IGNORE_INDEX,
    Batch,
    Collator,
    TokenRow,
    as_array,
    check_token_rows,
    padded,
)
from paddle_trainers.data.batching.groups import offsets, split_by_tokens
from paddle_trainers.errors import UserError

SIZES = "row_sizes"  # how many sequences each row has
USUAL_LABELS = ("labels", "start_positions", "end_positions")
_INPUTS = ("input_ids", "token_type_ids", "attention_mask")


@dataclass(frozen=True)
class TaskCollator(Collator):
    """A row's `input_ids` is one sequence or a list of them. One number as the label of a list is a float for each."""

    label_names: Sequence[str] = USUAL_LABELS
    token_labels: Sequence[str] = ()  # those of them that have a label for each token

    def __call__(self, rows: Sequence[TokenRow]) -> dict[str, np.ndarray]:
        check_token_rows(rows)
        first = rows[0]
        nested = len(first["input_ids"]) > 0 and np.ndim(first["input_ids"][0]) > 0

        def column(key: str) -> list:
            """The field's value for each sequence."""
            if nested:
                return [value for row in rows for value in row[key]]
            return [row[key] for row in rows]

        batch = super().__call__([{"input_ids": ids} for ids in column("input_ids")])
        width = batch["input_ids"].shape[1]
        for key in ("token_type_ids", "attention_mask"):
            if key in first:
                batch[key] = padded(column(key), 0, width)
        batch[SIZES] = np.array([len(row["input_ids"]) if nested else 1 for row in rows])
        for key in self.label_names:
            if key not in first:
                continue
            if key in self.token_labels:
                if [np.shape(tags) for tags in column(key)] != [np.shape(ids) for ids in column("input_ids")]:
                    raise UserError(f"A row's {key} must have a label for each of its input_ids, or -100.")
                batch[key] = padded(column(key), IGNORE_INDEX, width)
            elif nested and np.ndim(first[key]) == 0:
                batch[key] = np.repeat([float(row[key]) for row in rows], batch[SIZES])
            else:
                batch[key] = np.array(column(key))
        return batch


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
        batch: Batch,
        pad_id: int | None,
        label_names: Sequence[str] = ("labels",),
        others: Sequence[str] = (),
        per_token: bool = False,
    ) -> "Sequences":
        """Without a mask, `pad_id` marks the padding. `others` are label fields that other heads read."""
        arrays = _arrays(batch, [*label_names, *others])
        ids = arrays["input_ids"].astype(np.int64)
        real = arrays.get("attention_mask", ids != pad_id).astype(bool)
        types = arrays.get("token_type_ids", np.zeros_like(ids)).astype(np.int64)
        sizes = arrays.get(SIZES, np.ones(len(ids), int))
        given = _given_labels(arrays, label_names)
        labels = np.full(len(ids), IGNORE_INDEX) if given is None else given
        shapes_agree = ids.ndim == 2 and ids.shape == real.shape == types.shape
        counts_agree = labels.shape[:1] == ids.shape[:1] == (sizes.sum(),)
        if not (shapes_agree and counts_agree and real.any(axis=1).all()):
            shapes = {key: list(array.shape) for key, array in arrays.items()}
            raise UserError(
                f"A batch has the shapes {shapes}. The token fields must all be [sequences, length], and each "
                "sequence needs a token and an entry in labels."
            )
        if labels.dtype.kind not in "biuf":
            raise UserError("A batch's labels must be numbers. Give each class as its place in the model's labels.")
        if per_token:
            labels = _token_labels(given, real)
        return cls(ids[real], types[real], real.sum(axis=1), labels, sizes)

    @classmethod
    def joined(cls, parts: Sequence["Sequences"]) -> "Sequences":
        return cls(
            ids=np.concatenate([part.ids for part in parts]),
            types=np.concatenate([part.types for part in parts]),
            lengths=np.concatenate([part.lengths for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            sizes=np.concatenate([part.sizes for part in parts]),
        )

    @property
    def positions(self) -> np.ndarray:
        """Each token's position in its sequence."""
        starts = self.lengths.cumsum() - self.lengths
        return np.arange(len(self.ids)) - np.repeat(starts, self.lengths)

    @property
    def row_numbers(self) -> np.ndarray:
        """Each sequence's row."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def by_row(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, self.sizes.cumsum()[:-1])

    def by_sequence(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, self.lengths.cumsum()[:-1])

    def groups(self, tokens: int | None) -> Iterator["Sequences"]:
        """Runs of whole rows of about equal size, none above `tokens` unless one row is."""
        first_sequence = offsets(self.sizes)
        first_token = offsets(self.lengths)[first_sequence]
        for rows in split_by_tokens(np.diff(first_token), tokens):
            part = slice(first_token[rows.start], first_token[rows.stop])
            sequences = slice(first_sequence[rows.start], first_sequence[rows.stop])
            yield Sequences(
                self.ids[part], self.types[part], self.lengths[sequences], self.labels[sequences], self.sizes[rows]
            )


def _arrays(batch: Batch, label_fields: Sequence[str]) -> dict[str, np.ndarray]:
    """The batch's fields as arrays with an entry a sequence. Refuses a field that nothing would read."""
    arrays = {key: as_array(value) for key, value in batch.items() if value is not None}
    understood = list(dict.fromkeys([*_INPUTS, SIZES, *label_fields]))
    if "input_ids" not in arrays or arrays.keys() - understood:
        raise UserError(
            f"A batch needs input_ids and may have {', '.join(understood[1:])}. This one has: "
            f"{', '.join(arrays)}. Check the collator, and the heads' label_names."
        )
    return _flattened(arrays) if arrays["input_ids"].ndim == 3 else arrays


def _flattened(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From [rows, choices, length], as transformers' collators for multiple choice give it."""
    rows, choices, _ = arrays["input_ids"].shape
    flat = {}
    for key, array in arrays.items():
        flat[key] = array.reshape(-1, array.shape[-1]) if key in _INPUTS else array.repeat(choices)
    flat[SIZES] = np.full(rows, choices)
    return flat


def _given_labels(arrays: dict[str, np.ndarray], label_names: Sequence[str]) -> np.ndarray | None:
    """The label fields, side by side if there are several. None unless the batch has them all."""
    if not label_names or not arrays.keys() >= set(label_names):
        return None
    if len(label_names) == 1:
        return arrays[label_names[0]]
    return np.column_stack([arrays[name] for name in label_names])


def _token_labels(labels: np.ndarray | None, real: np.ndarray) -> np.ndarray:
    """Each sequence's labels, moved to the left of any padding."""
    if labels is None:
        labels = np.full(real.shape, IGNORE_INDEX)
    if labels.shape != real.shape or labels.dtype.kind not in "iu":
        raise UserError(f"Tags must be integers of shape {list(real.shape)}, as input_ids is. Check the collator.")
    return padded([row[kept] for row, kept in zip(labels, real, strict=True)], IGNORE_INDEX)
