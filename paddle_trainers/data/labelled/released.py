"""Tells whether a checkpoint of release 0.1.0, which read some cells of a table otherwise, was trained on this data."""

import io
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr, redirect_stdout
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

    def had(self, fingerprint: str, saved: TextTokenizer, days: Iterable[str]) -> bool:
        """As for conversations, though neither the tokenizer that it saved nor the day bears on these rows."""
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # the run has reported its own rows
                settings = ReleasedSettings.copy_of(self.settings)
                train = read_splits(settings, self.layout, self.tokenizer, ["train"], self.seed)["train"]
                return self.dataset_of(train).fingerprint == fingerprint
        except UserError:  # The release could not have read this data.
            return False
