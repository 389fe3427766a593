"""Tells whether a checkpoint of release 0.1.0, which read some cells of a table otherwise, was trained on this data."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.io.records import ReleasedSettings
from paddle_trainers.data.labelled.dataset import TaskDataset
from paddle_trainers.data.labelled.store import TaskSplit, read_splits
from paddle_trainers.data.labelled.tokenizing import TaskLayout
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError


@dataclass
class ReleasedTaskRows:
    """What `read_splits` was given, and what makes the training dataset of its split."""

    settings: DataSettings
    layout: TaskLayout
    tokenizer: TextTokenizer
    seed: int
    dataset_of: Callable[[TaskSplit], TaskDataset]

    def has_tokenizer(self, saved: TextTokenizer) -> bool:
        return saved.backend.get_vocab() == self.tokenizer.backend.get_vocab()

    def replays(self, saved: TextTokenizer, days: Iterable[str]) -> Iterator[TaskDataset]:
        """Neither the tokenizer that the release saved nor the day bears on these rows."""
        with suppress(UserError):  # The release could not have read this data.
            yield self._replay()

    def _replay(self) -> TaskDataset:
        settings = ReleasedSettings.copy_of(self.settings)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # the run has reported its own rows
            train = read_splits(settings, self.layout, self.tokenizer, ["train"], self.seed)["train"]
            return self.dataset_of(train)
