"""Token rows as padded batches, in PaddleNLP's keys. Labels are already shifted: position t holds token t + 1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from paddle_trainers.errors import UserError

IGNORE_INDEX = -100
ROW_ENDS = "attn_mask_startend_row_indices"  # for each position of joined rows, where its own row ends

# What a collator returns. A field is an array, a tensor or nested lists, as that collator chose.
Batch = Mapping[str, Any]
# One row of a dataset, as the collators of this package take it: the same fields, without the batch dimension.
TokenRow = Mapping[str, Any]


def as_array(value: object) -> np.ndarray:
    """A tensor, an array or nested lists, as an array."""
    return value.numpy() if hasattr(value, "numpy") else np.asarray(value)


def round_up(length: int, multiple: int) -> int:
    return (length + multiple - 1) // multiple * multiple


def padded(
    rows: Sequence[Sequence[int] | np.ndarray], fill: int, width: int | None = None, *, left: bool = False
) -> np.ndarray:
    """The rows as one int64 matrix, `width` wide or else as wide as the longest."""
    if width is None:
        width = max(len(row) for row in rows)
    result = np.full((len(rows), width), fill, dtype=np.int64)
    for target, row in zip(result, rows, strict=True):
        start = width - len(row) if left else 0
        target[start : start + len(row)] = row
    return result


def real_positions(batch: Batch) -> np.ndarray:
    """Which positions are not padding, as booleans [rows, length].

    Without a mask, whatever follows a row's last label is padding, since it cannot change the loss.
    """
    if batch.get("attention_mask") is None:
        labelled = as_array(batch["labels"]) != IGNORE_INDEX
        return np.logical_or.accumulate(labelled[:, ::-1], axis=1)[:, ::-1]
    mask = visible(batch["attention_mask"])
    if mask.ndim == 2:
        return mask
    sees_itself = mask.diagonal(axis1=-2, axis2=-1)
    by_head = sees_itself.reshape(len(mask), -1, mask.shape[-1])
    return by_head[:, 0]


def visible(mask: object) -> np.ndarray:
    """A mask as booleans, whether it holds ones and zeros or is to be added to the scores."""
    values = as_array(mask)
    is_additive = values.dtype.kind == "f" and (values.min() < 0 or not values.any())
    return values > -1 if is_additive else values.astype(bool)


def dense_mask(row_ends: np.ndarray) -> np.ndarray:
    """The mask [rows, 1, query, key] that keeps joined rows apart."""
    keys = np.arange(row_ends.shape[-1])
    queries = keys[:, None]
    return (keys <= queries) & (queries < row_ends.reshape(-1, 1, 1, len(keys)))


def check_ids(name: str, values: np.ndarray, size: int | None) -> None:
    """Refuses ids outside an embedding table of `size` rows. A model that does not say its size is not checked."""
    if not size or not values.size:
        return
    lowest = values.min()
    highest = values.max()
    if lowest < 0 or highest >= size:
        raise UserError(
            f"{name} holds ids from {lowest} to {highest}, and the model has {size} tokens. Use the model's own "
            "tokenizer, and -100 for labels that are not trained."
        )


def check_length(length: int, limit: int | None) -> None:
    """Refuses a row with more positions than the model has. A model without a limit takes any."""
    if limit and length > limit:
        raise UserError(f"A row has {length} positions, and the model has {limit}. Cut the rows shorter.")


def check_shifted(ids: np.ndarray, labels: np.ndarray) -> None:
    """Refuses labels that are the inputs themselves, as transformers takes them.

    A shifted label is the next input. So where shifted labels equal their inputs, two neighbours cannot differ.
    """
    supervised = labels != IGNORE_INDEX
    neighbours_differ = supervised[:, 1:] & supervised[:, :-1] & (labels[:, 1:] != labels[:, :-1])
    if neighbours_differ.any() and (labels == ids)[supervised].all():
        raise UserError(
            "The labels are the input_ids themselves, as transformers takes them, so the model would learn to repeat "
            "its input. Here position t holds token t + 1: give each row input_ids[:-1] and labels[1:], or give the "
            "trainer rows of text."
        )


def check_token_rows(rows: Sequence[object]) -> None:
    """Refuses rows that no collator of ours could pad."""
    for row in rows:
        names = list(map(str, row.keys())) if hasattr(row, "keys") else []  # a pandas Series is no Mapping
        if "input_ids" not in names:
            found = f"has {', '.join(names)}" if names else f"is a {type(row).__name__}"
            raise UserError(
                f"A row needs input_ids, and this one {found}. A trainer tokenises rows of text itself where they come "
                "as a path, a list or a datasets.Dataset, and it has no data_collator of yours."
            )
    partial = [name for name in ("labels", "position_ids") if len({name in cast(TokenRow, row) for row in rows}) > 1]
    if partial:
        raise UserError(f"Some rows have {partial[0]}, and others do not. Give all rows the same fields.")


def token_column(rows: Sequence[TokenRow], name: str) -> list[np.ndarray]:
    """Each row's ids under that name."""
    column = [as_array(row[name]) for row in rows]
    for row, ids in zip(rows, column, strict=True):
        if ids.ndim != 1 or ids.dtype.kind not in "iuf":
            raise UserError(f"A row's {name} must be one list of token ids, not {row[name]!r:.60}.")
    return column


@dataclass(frozen=True)
class Collator:
    """Pads on the right, to the longest row or to `length`, rounded up to `multiple`."""

    pad_id: int
    length: int | None = None
    multiple: int = 1

    def __call__(self, rows: Sequence[TokenRow]) -> dict[str, np.ndarray]:
        check_token_rows(rows)
        names = [name for name in ("input_ids", "labels", "position_ids", ROW_ENDS) if name in rows[0]]
        columns = {name: token_column(rows, name) for name in names}
        lengths = np.array([len(ids) for ids in columns["input_ids"]])
        width = round_up(max(lengths.max(), self.length or 1), self.multiple)
        fills = {"input_ids": self.pad_id, "labels": IGNORE_INDEX, "position_ids": 0, ROW_ENDS: width}
        # A row for generation has its reference in `labels`, which may be longer than its prompt.
        batch = {name: padded(ids, fills[name], max(width, *map(len, ids))) for name, ids in columns.items()}
        batch["attention_mask"] = (np.arange(width) < lengths[:, None]).astype(np.int64)
        return batch
