"""Token rows as the trainer reads them, singly or packed."""

import hashlib
import json
from collections.abc import Collection
from functools import cached_property

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, ROW_ENDS
from paddle_trainers.data.batching.groups import offsets
from paddle_trainers.data.build import Preparation
from paddle_trainers.data.former_rows import FormerRows
from paddle_trainers.data.io.cache import RowStore, digest
from paddle_trainers.data.text.example import Example
from paddle_trainers.data.text.packing import pack_best_fit, pack_in_order


def has_targets(store: RowStore, rows: np.ndarray) -> bool:
    return bool(store.lengths("trained")[rows].all())


class TokenDataset:
    """Some rows of a store. An item is `input_ids` and `labels`, shifted: position t of `labels` holds token t + 1.

    With `pack_starts`, an item is several rows end to end, with `position_ids` that restart at 0 and, in
    `attn_mask_startend_row_indices`, the index at which each position's own row ends.
    """

    def __init__(
        self, store: RowStore, rows: np.ndarray, stop_ids: tuple[int, ...], pack_starts: np.ndarray | None = None
    ) -> None:
        self.store = store
        self.rows = rows
        self.stop_ids = stop_ids
        self.chat: bool = store.facts["chat"]
        self.max_token_id: int = store.facts["max_token_id"]
        self.released: FormerRows | None = None
        self.preparation: Preparation | None = None
        self._pack_starts = pack_starts

    def __len__(self) -> int:
        return len(self.rows) if self._pack_starts is None else len(self._pack_starts) - 1

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        index = range(len(self))[index]  # counts a negative index from the end, and raises IndexError as a list does
        if self._pack_starts is None:
            return self.item_of_row(self.rows[index])
        rows = self.rows[self._pack_starts[index] : self._pack_starts[index + 1]]
        items = [self.item_of_row(row) for row in rows]
        lengths = np.array([len(item["labels"]) for item in items], np.int64)
        return {
            "input_ids": np.concatenate([item["input_ids"] for item in items]),
            "labels": np.concatenate([item["labels"] for item in items]),
            "position_ids": np.concatenate([np.arange(length) for length in lengths]),
            ROW_ENDS: np.repeat(np.cumsum(lengths), lengths),
        }

    def item_of_row(self, row: int) -> dict[str, np.ndarray]:
        tokens = self.store.row("tokens", row).astype(np.int64)
        labels = np.full_like(tokens, IGNORE_INDEX)
        for start, end in self.store.row("trained", row).reshape(-1, 2).tolist():
            labels[start:end] = tokens[start:end]
        return {"input_ids": tokens[:-1], "labels": labels[1:]}

    def example(self, index: int) -> Example:
        """What generation needs of a row of dev or test."""
        row = self.rows[index]
        shared, prompt_rest, src, tgt, references = json.loads(self.store.row("example", row).tobytes())
        return Example(self.store.row("tokens", row)[:shared].tolist() + prompt_rest, src, tgt, references)

    @cached_property
    def has_targets(self) -> bool:
        """False for a test split in which some row has no target: it can be predicted, but not scored."""
        return has_targets(self.store, self.rows)

    @cached_property
    def fingerprint(self) -> str:
        """Changes exactly when the items do, whatever file, format or setting they came from. Checkpoints store it."""
        arrays = [self.rows] if self._pack_starts is None else [self.rows, self._pack_starts]
        order = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
        return digest([self.store.content_digest(("tokens", "trained")), order])

    @property
    def input_lengths(self) -> np.ndarray:
        """Of each row, whose last token is only a label."""
        return self.store.lengths("tokens")[self.rows] - 1

    def uses_of(self, ids: Collection[int]) -> tuple[set[int], set[int]]:
        """Which of these tokens are inputs in some row, and which are trained targets."""
        tokens = self.store.column("tokens")
        starts = offsets(self.store.lengths("tokens"))
        positions = np.flatnonzero(np.isin(tokens, list(ids)))
        positions = positions[np.isin(np.searchsorted(starts, positions, "right") - 1, self.rows)]
        is_last = np.isin(positions + 1, starts)
        # Each trained span adds its start and its end, so a position is in one if an odd number come up to it.
        span_edges = self.store.column("trained") + np.repeat(starts[:-1], self.store.lengths("trained"))
        is_trained = np.searchsorted(span_edges, positions, "right") % 2 == 1
        is_target = is_trained & ~np.isin(positions, starts)
        return set(tokens[positions[~is_last]].tolist()), set(tokens[positions[is_target]].tolist())

    def packed(self, capacity: int, greedy: bool) -> "TokenDataset":
        pack = pack_best_fit if greedy else pack_in_order
        pack_of_row = np.array(pack(self.input_lengths.tolist(), capacity))
        rows_by_pack = self.rows[np.argsort(pack_of_row, kind="stable")]
        return TokenDataset(self.store, rows_by_pack, self.stop_ids, offsets(np.bincount(pack_of_row)))
