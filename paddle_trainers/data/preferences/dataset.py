"""Preference rows as the trainers read them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np

from paddle_trainers.data.batching.answers import DESIRABLE, PAIR_FIELDS, token_field
from paddle_trainers.data.io.cache import RowStore, digest
from paddle_trainers.data.text.dataset import TokenDataset

if TYPE_CHECKING:  # it imports Paddle, which `inspect` does without
    from paddle_trainers.data.batching.loaders import IndexedDataset


def other_index(index: int, rows: int) -> int:
    """The row whose answer KTO also scores after this row's prompt. A neighbour often has the same prompt."""
    return (index + rows // 2) % rows


def prompt_and_answers(store: RowStore, row: int) -> list[np.ndarray]:
    return np.split(store.row("tokens", row).astype(np.int64), store.row("trained", row)[::2])


class PreferenceDataset(TokenDataset):
    """An item is what `PairCollator` takes or, where rows have one answer, what `UnpairedCollator` takes."""

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        row = self.rows[index]
        prompt, *answers = prompt_and_answers(self.store, row)
        if len(answers) == 2:
            return dict(zip(PAIR_FIELDS, [prompt, *answers], strict=True))
        _, other = prompt_and_answers(self.store, self.rows[other_index(index, len(self))])
        label = self.store.row("desirable", row)[0]
        return {"prompt_ids": prompt, "completion_ids": answers[0], "other_ids": other, DESIRABLE: label}

    @cached_property
    def fingerprint(self) -> str:
        return digest([super().fingerprint, self.store.content_digest(["desirable"])])


@dataclass(frozen=True)
class WithOtherAnswers:
    """A user's rows for KTO, each with `other_ids` unless it has its own."""

    rows: "IndexedDataset"

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, object]:
        other = token_field(self.rows[other_index(index, len(self))], "completion_ids")
        return {"other_ids": other, **cast(Mapping[str, object], self.rows[index])}
