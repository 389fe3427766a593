"""A task's rows as the trainer reads them. An item has `input_ids`, `token_type_ids` and `labels`."""

from functools import cached_property
from typing import Any

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.io.cache import digest
from paddle_trainers.data.labelled.labels import LabelReader
from paddle_trainers.data.labelled.store import TaskSplit


class TaskDataset:
    """Rows that are one sequence each, or a list of them with a label for each."""

    def __init__(self, split: TaskSplit, *choices: Any) -> None:
        """`choices` are whatever else decides the items."""
        self.split, self._choices = split, choices

    def __len__(self) -> int:
        return len(self.split.rows)

    @cached_property
    def fingerprint(self) -> str:
        content = self.split.store.content_digest(("tokens", "types", "lengths", "answer", "label"))
        return digest([content, self.split.rows.tolist(), self._choices])[:16]

    def _item(self, row: int, labels: Any, chosen: Any = None) -> dict[str, Any]:
        """`chosen` is the number of one of the row's sequences, or a list of such."""
        store = self.split.store
        ends = store.row("lengths", row).cumsum()[:-1]
        item = {"labels": labels}
        for key, column in (("input_ids", "tokens"), ("token_type_ids", "types")):
            parts = np.split(store.row(column, row), ends)
            item[key] = (
                parts if chosen is None else parts[chosen] if isinstance(chosen, int) else [parts[i] for i in chosen]
            )
        return item

    def example(self, index: int) -> dict[str, Any]:
        """What a prediction repeats of the row (`shown`), its `label`, and a question's `windows`."""
        row = self.split.rows[index]
        return {**self.split.read("example", row), "label": self.split.read("label", row)}


class LabelledRows(TaskDataset):
    def __init__(self, split: TaskSplit, reader: LabelReader, names: tuple[str, ...]) -> None:
        super().__init__(split, reader.kind, names)
        self.reader, self.numbers = reader, {name: number for number, name in enumerate(names)}

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.split.rows[index]
        return self._item(row, self.reader.target(self.split.read("label", row), self.numbers), 0)

    def example(self, index: int) -> dict[str, Any]:
        example = super().example(index)
        return {**example, "label": self.reader.plain(example["label"])}


class ScoredPairs(TaskDataset):
    """Two texts to embed and their score over `max_score`, or one text and no score."""

    def __init__(self, split: TaskSplit, max_score: float) -> None:
        super().__init__(split, max_score)
        self.max_score = max_score

    def __getitem__(self, index: int) -> dict[str, Any]:
        score = self.split.read("label", row := self.split.rows[index])
        return self._item(row, np.nan if score is None else score / self.max_score)


class Groups(TaskDataset):
    """A query's documents, labelled 1 or 0. With `lone_query`, the query is a sequence of its own, labelled -100.

    With `max_negatives`, an item is one positive and at most that many negatives, drawn from (seed, epoch, row).
    """

    epoch = 0

    def __init__(self, split: TaskSplit, lone_query: bool, max_negatives: int | None, seed: int) -> None:
        super().__init__(split, max_negatives)
        self.first, self.max_negatives, self.seed = int(lone_query), max_negatives, seed

    def __getitem__(self, index: int) -> dict[str, Any]:
        positives = self.split.read("label", row := self.split.rows[index])
        labels = np.full(len(self.split.store.row("lengths", row)), IGNORE_INDEX)
        if positives is not None:
            labels[self.first :] = np.arange(len(labels) - self.first) < positives
        if self.max_negatives is None:
            return self._item(row, labels)
        random = np.random.RandomState([self.seed, self.epoch, row])
        negatives = random.permutation(np.flatnonzero(labels == 0))[: self.max_negatives]
        chosen = [*range(self.first), self.first + random.randint(positives), *negatives]
        return self._item(row, labels[chosen], chosen)


class Questions(TaskDataset):
    """An item is a question's windows, each labelled with its answer's first and last position, or one window alone.

    A window without the answer points at its first token, or with `causal` at its last.
    """

    def __init__(self, split: TaskSplit, causal: bool, single_windows: bool) -> None:
        super().__init__(split)
        self.causal = causal
        self._ends = split.store.lengths("lengths")[split.rows].cumsum() if single_windows else None

    def __len__(self) -> int:
        return len(self.split.rows) if self._ends is None else int(self._ends[-1])

    def _labels(self, row: int) -> np.ndarray:
        store = self.split.store
        positions, null = (
            store.row("answer", row).reshape(-1, 2),
            (store.row("lengths", row)[:, None] - 1) * self.causal,
        )
        known = self.split.read("label", row) is not None
        return np.where(positions < 0, null if known else IGNORE_INDEX, positions).astype(np.int64)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self._ends is None:
            return self._item(row := self.split.rows[index], self._labels(row))
        question = np.searchsorted(self._ends, index := range(len(self))[index], side="right")
        row, window = self.split.rows[question], int(index - self._ends[question])  # counted from the last
        return self._item(row, self._labels(row)[window], window)
