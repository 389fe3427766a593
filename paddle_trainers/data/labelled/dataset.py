"""A task's rows as the trainer reads them. An item has `input_ids`, `token_type_ids` and `labels`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, TokenRow
from paddle_trainers.data.build import Preparation
from paddle_trainers.data.former_rows import FormerRows
from paddle_trainers.data.io.cache import digest
from paddle_trainers.data.labelled.labels import LabelReader
from paddle_trainers.data.labelled.store import TaskSplit


class TaskDataset:
    """Rows that are one sequence each, or a list of them with a label for each."""

    def __init__(self, split: TaskSplit, *choices: object) -> None:
        """`choices` are whatever else decides the items."""
        self.split = split
        self.store = split.store
        self.rows = split.rows
        self.released: FormerRows | None = None
        self.preparation: Preparation | None = None
        self._choices = choices

    def __len__(self) -> int:
        return len(self.split.rows)

    def __getitem__(self, index: int) -> TokenRow:
        raise NotImplementedError

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the items do. Checkpoints store it."""
        content = self.split.store.content_digest(("tokens", "types", "lengths", "answer", "label"))
        return digest([content, self.split.rows.tolist(), self._choices])[:16]

    def example(self, index: int) -> dict[str, Any]:
        """What a prediction repeats of the row (`shown`), its `label`, and a question's `windows`."""
        row = self.split.rows[index]
        return {**self.split.example(row), "label": self.split.label(row)}

    def _one_sequence(self, row: int, number: int, labels: object) -> TokenRow:
        ids = self.split.sequences("tokens", row)
        types = self.split.sequences("types", row)
        return {"labels": labels, "input_ids": ids[number], "token_type_ids": types[number]}

    def _many_sequences(self, row: int, labels: object, chosen: Sequence[int] | None = None) -> TokenRow:
        """All the row's sequences, or the `chosen` ones."""
        ids = self.split.sequences("tokens", row)
        types = self.split.sequences("types", row)
        if chosen is not None:
            ids = [ids[number] for number in chosen]
            types = [types[number] for number in chosen]
        return {"labels": labels, "input_ids": ids, "token_type_ids": types}


class LabelledRows(TaskDataset):
    """One sequence and its class, its classes or its score. `kind` and `labels` are those of the head."""

    def __init__(self, split: TaskSplit, reader: LabelReader, names: tuple[str, ...]) -> None:
        super().__init__(split, reader.kind, names)
        self.reader = reader
        self.kind = reader.kind
        self.labels = list(names)
        self.numbers = {name: number for number, name in enumerate(names)}

    def __getitem__(self, index: int) -> TokenRow:
        row = self.split.rows[index]
        return self._one_sequence(row, 0, self.reader.target(self.split.label(row), self.numbers))

    def example(self, index: int) -> dict[str, Any]:
        example = super().example(index)
        return {**example, "label": self.reader.plain(example["label"])}


class ScoredPairs(TaskDataset):
    """Two texts to embed and their score over `max_score`, or one text and no score."""

    def __init__(self, split: TaskSplit, max_score: float) -> None:
        super().__init__(split, max_score)
        self.max_score = max_score

    def __getitem__(self, index: int) -> TokenRow:
        row = self.split.rows[index]
        score = cast(float | None, self.split.label(row))
        return self._many_sequences(row, np.nan if score is None else score / self.max_score)


class Groups(TaskDataset):
    """A query's documents, labelled 1 or 0. With `lone_query`, the query is a sequence of its own, labelled -100.

    With `max_negatives`, an item is one positive and at most that many negatives, drawn from (seed, epoch, row).
    """

    epoch = 0

    def __init__(self, split: TaskSplit, lone_query: bool, max_negatives: int | None, seed: int) -> None:
        super().__init__(split, max_negatives)
        self.max_negatives = max_negatives
        self.seed = seed
        self._first_document = 1 if lone_query else 0

    def __getitem__(self, index: int) -> TokenRow:
        row = self.split.rows[index]
        positives = cast(int | None, self.split.label(row))
        first = self._first_document
        labels = np.full(len(self.split.store.row("lengths", row)), IGNORE_INDEX)
        if positives is not None:
            labels[first:] = np.arange(len(labels) - first) < positives
        if self.max_negatives is None or positives is None:
            return self._many_sequences(row, labels)
        random = np.random.RandomState([self.seed, self.epoch, row])
        negatives = random.permutation(np.flatnonzero(labels == 0))[: self.max_negatives]
        positive = first + random.randint(positives)
        chosen = [*range(first), positive, *negatives]
        return self._many_sequences(row, labels[chosen], chosen)


class Questions(TaskDataset):
    """An item is a question's windows, each labelled with its answer's first and last position, or one window alone.

    A window without the answer points at its first token, or with `causal` at its last.
    """

    def __init__(self, split: TaskSplit, causal: bool, single_windows: bool) -> None:
        super().__init__(split)
        self.causal = causal
        # For each question, how many windows it and the earlier ones have.
        self._window_ends = split.store.lengths("lengths")[split.rows].cumsum() if single_windows else None

    def __len__(self) -> int:
        return len(self.split.rows) if self._window_ends is None else int(self._window_ends[-1])

    def __getitem__(self, index: int) -> TokenRow:
        if self._window_ends is None:
            row = self.split.rows[index]
            return self._many_sequences(row, self._labels(row))
        index = range(len(self))[index]  # counts a negative index from the end, and raises IndexError as a list does
        question = np.searchsorted(self._window_ends, index, side="right")
        row = self.split.rows[question]
        window = int(index - self._window_ends[question])  # negative, so counted from the question's last
        return self._one_sequence(row, window, self._labels(row)[window])

    def _labels(self, row: int) -> np.ndarray:
        """[windows, 2]"""
        positions = self.split.store.row("answer", row).reshape(-1, 2)
        no_answer: np.ndarray | int
        if self.split.label(row) is None:
            no_answer = IGNORE_INDEX
        elif self.causal:
            no_answer = self.split.store.row("lengths", row)[:, None] - 1
        else:
            no_answer = 0
        return np.where(positions < 0, no_answer, positions).astype(np.int64)
