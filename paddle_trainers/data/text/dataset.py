"""Token rows as the trainer reads them, singly or packed."""

import hashlib
import json
from bisect import bisect_left, insort
from functools import cached_property

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.io.cache import RowStore, digest
from paddle_trainers.data.text.example import Example

_PACKING_WINDOW = 2000


class TokenDataset:
    """Some rows of a store. An item is `input_ids` and `labels`, shifted: position t of `labels` holds token t + 1.

    With `packs`, an item is several rows end to end, with `position_ids` that restart at 0 and, in
    `attn_mask_startend_row_indices`, the index at which each position's own row ends.
    """

    def __init__(
        self, store: RowStore, rows: np.ndarray, stop_ids: tuple[int, ...], packs: np.ndarray | None = None
    ) -> None:
        self.store, self.rows, self.stop_ids, self._packs = store, rows, stop_ids, packs
        self.chat: bool = store.facts["chat"]
        self.max_token_id: int = store.facts["max_token_id"]

    def __len__(self) -> int:
        return len(self.rows) if self._packs is None else len(self._packs) - 1

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        index = range(len(self))[index]
        if self._packs is None:
            return self._row(self.rows[index])
        parts = [self._row(row) for row in self.rows[self._packs[index] : self._packs[index + 1]]]
        lengths = np.array([len(part["labels"]) for part in parts], np.int64)
        return {
            **{name: np.concatenate([part[name] for part in parts]) for name in ("input_ids", "labels")},
            "position_ids": np.concatenate([np.arange(length) for length in lengths]),
            "attn_mask_startend_row_indices": np.repeat(np.cumsum(lengths), lengths),
        }

    def _row(self, row: int) -> dict[str, np.ndarray]:
        tokens = self.store.row("tokens", row).astype(np.int64)
        labels = np.full_like(tokens, IGNORE_INDEX)
        for start, end in self.store.row("trained", row).reshape(-1, 2).tolist():
            labels[start:end] = tokens[start:end]
        return {"input_ids": tokens[:-1], "labels": labels[1:]}

    def example(self, index: int) -> Example:
        """What generation needs of a row of dev or test."""
        row = self.rows[index]
        prompt_length, *texts = json.loads(self.store.row("example", row).tobytes())
        return Example(self.store.row("tokens", row)[:prompt_length].tolist(), *texts)

    @cached_property
    def has_targets(self) -> bool:
        """False for a test split in which some row has no target: it can be predicted, but not scored."""
        return bool(self.store.lengths("trained")[self.rows].all())

    @cached_property
    def fingerprint(self) -> str:
        """Changes exactly when the items do, whatever file, format or setting they came from."""
        order = [hashlib.sha256(part.tobytes()).hexdigest() for part in (self.rows, self._packs) if part is not None]
        return digest([self.store.content_digest(("tokens", "trained")), order])

    def packed(self, capacity: int, greedy: bool) -> "TokenDataset":
        lengths = (self.store.lengths("tokens")[self.rows] - 1).tolist()
        pack_of = np.array((_best_fit if greedy else _in_order)(lengths, capacity))
        starts = np.concatenate([[0], np.cumsum(np.bincount(pack_of))])
        return TokenDataset(self.store, self.rows[np.argsort(pack_of, kind="stable")], self.stop_ids, starts)


def _in_order(lengths: list[int], capacity: int) -> list[int]:
    """Each row's pack, where a pack is closed by the first row that does not fit."""
    packs, pack, used = [], 0, 0
    for length in lengths:
        pack, used = (pack, used + length) if used + length <= capacity else (pack + 1, length)
        packs.append(pack)
    return packs


def _best_fit(lengths: list[int], capacity: int) -> list[int]:
    """Each row's pack, where the rows of a window go, longest first, to the fullest pack that has room."""
    packs, count = [0] * len(lengths), 0
    for start in range(0, len(lengths), _PACKING_WINDOW):
        free: list[tuple[int, int]] = []
        for row in sorted(range(start, min(start + _PACKING_WINDOW, len(lengths))), key=lambda row: -lengths[row]):
            at = bisect_left(free, (lengths[row], 0))
            room, packs[row] = free.pop(at) if at < len(free) else (capacity, count)
            count = max(count, packs[row] + 1)
            insort(free, (room - lengths[row], packs[row]))
    return packs
