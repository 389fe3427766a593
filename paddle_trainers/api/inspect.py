"""`inspect`: how data is read, through the readers and builders that training uses. Imports no Paddle."""

import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np

from paddle_trainers.api.inspect_settings import choose_settings, choose_sources, typed_keys
from paddle_trainers.api.inspect_tokens import InspectedRow, inspect_row
from paddle_trainers.checkpoint.model_folders import config_of, tokenizer_folder
from paddle_trainers.config.checks import require
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.task_names import LANGUAGE_MODEL_TASKS, PREFERENCE_TASKS
from paddle_trainers.console import notice, own_notices
from paddle_trainers.data import build
from paddle_trainers.data.batching.mixing import epoch_sizes
from paddle_trainers.data.choosing import files_of_every_split
from paddle_trainers.data.io.records import BadRows
from paddle_trainers.data.labelled.reading import LabelledReader
from paddle_trainers.data.labelled.store import LabelledBuilder
from paddle_trainers.data.preferences.builder import PreferenceBuilder
from paddle_trainers.data.preferences.reading import PreferenceReader
from paddle_trainers.data.reading import SplitFiles, SplitReader
from paddle_trainers.data.text.builder import CausalLMBuilder
from paddle_trainers.data.text.reading import ConversationReader
from paddle_trainers.data.text.seq2seq import Seq2SeqBuilder, Seq2SeqReader
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import context_length
from paddle_trainers.models.head_spec import heads_in
from paddle_trainers.models.hub import model_folder
from paddle_trainers.tasks.reading.row_layout import row_layout

DEFAULT_ROWS = 3


@dataclass(frozen=True, eq=False)
class InspectedSplit:
    """One split of one source, as `inspect` found it.

    Attributes:
        files: Its `name`, such as "train", its `paths`, and its `label`, which in a mix names the source too.
        task: The task that it was read for.
        description: The files' format and the rows' shape.
        lengths: Of each usable row: its characters or, with a model, its tokens before any cut.
        rows: Without a model, the first rows as they were read.
        token_rows: With a model, the first rows in its tokens.
        limits: With a model, the keys that cut a row, and their values.
        cuts: What those have cut, in words. Empty if nothing.
    """

    files: SplitFiles
    task: str
    description: str
    lengths: np.ndarray
    _settings: FinetuneSettings = field(repr=False)
    rows: list[dict[str, object]] = field(default_factory=list)
    token_rows: list[InspectedRow] = field(default_factory=list)
    limits: dict[str, int] = field(default_factory=dict)
    cuts: str = ""

    @property
    def num_rows(self) -> int:
        """The count of usable rows."""
        return len(self.lengths)

    def all_rows(self) -> Iterator[dict[str, object]]:
        """Reads the files again, and yields every usable row in a shape that reads back the same."""
        for _, row in _reader(self.files, self._settings):
            yield row.to_json()


@dataclass(frozen=True)
class Inspection:
    """What `inspect` returns.

    Attributes:
        splits: By their labels: "train", "dev" and "test", or "data" for files whose names say no split. In a mix
            the source follows, as in "train (a)".
        mix: For each source of a mix that is trained on, the count of its own rows and of its rows in an epoch.
    """

    splits: dict[str, InspectedSplit]
    mix: dict[str, tuple[int, int]]


@own_notices()
def inspect(
    data: str | os.PathLike[str] | Sequence[object] | Mapping[str, object] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    rows: int = DEFAULT_ROWS,
    **keys: object,
) -> Inspection:
    """Read data as training would, and return each split's count, lengths and first rows.

        split = inspect("my.csv", columns={"src": "question", "tgt": "answer"}).splits["data"]
        split.num_rows, split.rows[0]

    Data that training would refuse raises `UserError`. No model's weights are loaded.

    Args:
        data: A file, a glob, a folder or a data set, or several, in any form of the key `dataset_name_or_path`.
        model: Count in this model's tokens, and tell what is cut and what is trained.
        config: A config file to take the task, the data and its settings from. `data` and `keys` win over it.
        rows: How many rows of each split to return. A split's `all_rows()` yields every one.
        **keys: The config keys that say how rows are read, such as `columns` and `task`, and with a model those that
            say how they are tokenised, such as `max_length`. Without `task`, the columns tell it.
    """
    splits = list(inspect_splits(data, model, config, rows, keys))
    return Inspection({split.files.label: split for split in splits}, mix_of(splits))


def inspect_splits(
    data: object,
    model: str | os.PathLike[str] | None,
    config: str | os.PathLike[str] | None,
    rows: int,
    keys: Mapping[str, object],
) -> Iterator[InspectedSplit]:
    """`inspect`, a split at a time, so that the command shows one while it reads the next."""
    require("rows", rows, isinstance(rows, int), "a whole number")
    if rows < 0:
        raise UserError("--rows cannot be negative.")
    typed = typed_keys(keys, has_model=bool(model))
    config_file = os.fspath(config) if config else None
    splits = [files for source in choose_sources(data, config_file, typed) for files in files_of_every_split(source)]
    folder = model_folder(model, weights=False) if model else None
    settings = choose_settings(config_file, typed, splits[0], folder)
    if folder:
        return _tokenize(splits, settings, folder, rows)
    return (_read(files, settings, rows) for files in splits)


def mix_of(splits: Sequence[InspectedSplit]) -> dict[str, tuple[int, int]]:
    trained = [(split.files.source, split.num_rows) for split in splits if split.files.name == "train"]
    mixed = [(source, count) for source, count in trained if source and source.name and source.weight != 0]
    sizes = epoch_sizes([count for _, count in mixed], [source.weight for source, _ in mixed])
    return {source.name: (count, size) for (source, count), size in zip(mixed, sizes, strict=True)}


def _read(files: SplitFiles, settings: FinetuneSettings, rows_kept: int) -> InspectedSplit:
    reader = _reader(files, settings)
    lengths = array("q")
    first_rows: list[dict[str, object]] = []
    for _, row in reader:
        lengths.append(row.characters)
        if len(first_rows) < rows_kept:
            first_rows.append(row.to_json())
    reader.check_usable(len(lengths))
    build.report_left_out(files.label, reader.bad, reader.untargeted)
    for text in reader.notices if isinstance(reader, ConversationReader) else ():
        notice(f"{files.label}: {text}")
    return InspectedSplit(files, settings.task, reader.description, np.array(lengths), settings, rows=first_rows)


def _tokenize(
    all_files: Sequence[SplitFiles], settings: FinetuneSettings, model: Path, rows_kept: int
) -> Iterator[InspectedSplit]:
    builder = _builder(settings, model)
    stores = build.tokenize_splits(builder, all_files)
    splits = {
        files.label: build.Split(files.name, stores[files.label], np.arange(len(stores[files.label])))
        for files in all_files
    }
    for files in all_files:
        split = splits[files.label]
        facts = split.store.facts
        build.report_left_out(files.label, BadRows(**facts["bad"]), BadRows(**facts["untargeted"]))
        for text in builder.notices(split):
            notice(text)
        yield InspectedSplit(
            files,
            settings.task,
            facts["description"],
            np.array(split.store.column("whole_length")),
            settings,
            token_rows=[inspect_row(builder, split, row) for row in split.rows[:rows_kept]],
            limits=dict(builder.limits),
            cuts=builder.describe_cuts(split),
        )
    for _, of_one_source in groupby(all_files, key=lambda files: files.source):
        build.report_overlap({files.name: splits[files.label] for files in of_one_source})


def _reader(files: SplitFiles, settings: FinetuneSettings) -> SplitReader:
    if settings.task == "seq2seq":
        return Seq2SeqReader(files, settings)
    if settings.task in LANGUAGE_MODEL_TASKS:
        return ConversationReader(files, settings)
    if settings.task in PREFERENCE_TASKS:
        return PreferenceReader(files, settings, settings.task)
    return LabelledReader(files, settings, settings.task, settings.label_separator)


def _builder(settings: FinetuneSettings, model: Path) -> build.RowBuilder:
    tokenizer = TextTokenizer.from_folder(tokenizer_folder(str(model)))
    if settings.task == "seq2seq":
        return Seq2SeqBuilder(settings, tokenizer, context_length(config_of(str(model))))
    if settings.task in LANGUAGE_MODEL_TASKS:
        return CausalLMBuilder(settings, tokenizer)
    if settings.task in PREFERENCE_TASKS:
        return PreferenceBuilder(settings, tokenizer, settings.task, settings.max_pair_length)
    config = config_of(str(model))
    heads, active = heads_in(config, model)
    return LabelledBuilder(settings, tokenizer, row_layout(settings, config, heads.get(active)))
