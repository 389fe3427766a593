"""What a training dataset offers so that a checkpoint of release 0.1.0 can recognise it."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer


class Rows(Protocol):
    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...


class FormerRows(Protocol):
    """A run's training data under the release's rules. A dataset has it as `released`."""

    settings: DataSettings

    def has_tokenizer(self, saved: TextTokenizer) -> bool:
        """Whether the run still has the tokenizer and the template that the release saved."""

    def replays(self, saved: TextTokenizer, days: Iterable[str]) -> Iterator[Rows]:
        """The rows on each of the days that make a difference. Nothing, if the release could not have read them."""
