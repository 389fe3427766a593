"""Reads a split's files as rows, before any tokenizer, and keeps count of the rows that it leaves out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.source_list import Source
from paddle_trainers.data.io.locations import SplitCopy
from paddle_trainers.data.io.records import BadRows
from paddle_trainers.errors import UserError

SAMPLE_ROWS = 100  # from this many rows at its start, a file's shape is told


class CommonRecord(Protocol):
    """What every shape of one kind of data is converted to."""

    @property
    def has_target(self) -> bool: ...

    @property
    def characters(self) -> int: ...

    def to_json(self) -> dict[str, object]:
        """The row in a shape that reads back the same."""


Row = TypeVar("Row", bound=CommonRecord, covariant=True)


class RowFile(Protocol[Row]):
    """One open file. It yields each usable row with its place, such as `train.csv, line 3`."""

    description: str

    def __iter__(self) -> Iterator[tuple[str, Row]]: ...


@dataclass(frozen=True)
class SplitFiles:
    name: str
    paths: Sequence[Path]
    source: Source | None = None
    held_out: float = 0.0  # the share of the rows that is dev, where train and dev are the same files

    @property
    def label(self) -> str:
        """The split, and in a mix the source."""
        return f"{self.name} ({self.source.name})" if self.source and self.source.name else self.name

    @property
    def predict(self) -> bool:
        """Whether rows without a target are kept."""
        return self.name == "test"

    @property
    def origin(self) -> str:
        return f"{self.paths[0]}" if len(self.paths) == 1 else f"{len(self.paths)} files"


class SplitReader(ABC, Generic[Row]):
    """The rows of all of a split's files, as (place, row). Each pass counts `bad` and `untargeted` afresh."""

    no_target_reason = "no target"

    def __init__(self, files: SplitFiles, settings: DataSettings) -> None:
        self.files = files
        self.settings = settings.for_source(files.source)
        self.on_row: Callable[[], object] = lambda: None
        self.bad = BadRows()
        self.untargeted = BadRows()
        self.formats: list[str] = []

    @abstractmethod
    def open(self, path: Path) -> RowFile[Row]:
        """Opens one file, which adds its unusable rows to `self.bad`."""

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        self.bad = BadRows()
        self.untargeted = BadRows()
        self.formats = []
        keep_untargeted = self.files.predict
        for path in self.files.paths:
            file = self.open(path)
            if file.description not in self.formats:
                self.formats.append(file.description)
            for where, row in file:
                self.on_row()
                if row.has_target or keep_untargeted:
                    yield where, row
                else:
                    self.untargeted.add(where, self.no_target_reason)

    @property
    def description(self) -> str:
        """How the files were read."""
        return "; ".join(self.formats)

    def check_usable(self, kept_rows: int) -> None:
        """After a pass: stops for bad rows, unless they are to be skipped, and for data of which nothing is left."""
        if not self.settings.skip_bad_rows:
            faulty = "data set" if isinstance(self.files.paths[0], SplitCopy) else "file"
            self.bad.refuse(f"Correct the {faulty}, or set skip_bad_rows to leave such rows out.")
        if not kept_rows:
            names = ", ".join(f"{path}" for path in self.files.paths[:3])
            raise UserError(
                f"No row of {names} can be used: {self.untargeted.count:,} have no target, and "
                f"{self.bad.count:,} are bad.{self.bad.listing()}"
            )
