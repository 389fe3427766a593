"""The config keys that say where the data is and how its files are read."""

import copy
from dataclasses import dataclass
from typing import TypeVar

from paddle_trainers.config.checks import must_be, one_of
from paddle_trainers.config.keys import Effect, Settings, key
from paddle_trainers.config.source_list import Source, sources_in
from paddle_trainers.errors import UserError

TEXT_FORMATS = ("auto", "json", "csv", "text")
# source_list.py reads these forms.
Sources = str | list[object] | dict[str, object]

AnySettings = TypeVar("AnySettings", bound="SourceSettings")


def _check_encoding(name: str, encoding: str) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise UserError(f"{name} {encoding!r} is not an encoding. Examples: utf-8, gb18030, windows-1252.") from error


@dataclass
class SourceSettings(Settings):
    dataset_name_or_path: Sources | None = key(
        None,
        "A data file, a glob, a folder with train, dev and test, or a Hugging Face data set; or several, as a=3 b=1; "
        "or an object with one for each split.",
        effects=Effect.CACHE_NEUTRAL,  # the cache goes by the files' contents
    )
    columns: dict[str, str] | None = key(
        None, "Your names for the fields, as src=question,tgt=answer or as JSON.", effects=Effect.READING
    )
    data_format: str = key(
        "auto",
        "auto, json, csv or text: how a text file is read.",
        check=one_of(TEXT_FORMATS, advice="Parquet, xlsx and gzip are always recognised."),
        effects=Effect.READING,
    )
    data_encoding: str | None = key(
        None,
        "The encoding of the data files, such as gb18030. Detected if unset.",
        check=_check_encoding,
        effects=Effect.READING,
    )
    data_sheet: str | None = key(
        None, "The sheet to read, in a workbook where several hold data.", effects=Effect.READING
    )
    skip_bad_rows: bool = key(False, "Skip and count bad rows instead of stopping.", effects=Effect.READING)
    dev_fraction: float = key(
        0.0,
        "The share of train to hold out as dev, where the data has no dev split.",
        check=must_be("at least 0 and below 1, such as 0.1", lambda share: 0 <= share < 1),
        effects=Effect.CACHE_NEUTRAL,
    )

    def check_together(self) -> None:
        for source in self.sources():
            if source.reading:
                SourceSettings().for_source(source).check()

    def sources(self) -> list[Source]:
        return sources_in(self.dataset_name_or_path)

    def for_source(self: AnySettings, source: Source | None) -> AnySettings:
        """These settings, with the source's own values over them."""
        if source is None or not source.reading:
            return self
        settings = copy.copy(self)
        vars(settings).update(source.reading)
        return settings
