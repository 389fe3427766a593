"""From the data settings to each split's cached rows, for the tasks whose labels belong to a row."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.batching.plan import chunks
from paddle_trainers.data.build import COMMON_COLUMNS, RowBuilder, Split, build_splits, row_identity
from paddle_trainers.data.io.cache import RowStore, RowWriter
from paddle_trainers.data.io.records import RowError, counted
from paddle_trainers.data.labelled.reading import LabelledReader
from paddle_trainers.data.labelled.records import Form, Label, TaskRow
from paddle_trainers.data.labelled.tokenizing import RowTokenizer, TaskLayout, TokenSequence
from paddle_trainers.data.reading import SplitFiles
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError

_ROWS_AT_ONCE = 256
_FORM_WORDS = {"text": "single texts", "pair": "pairs of texts", "group": "queries", "question": "questions"}


class TaskSplit(Split):
    """A split of labelled rows. `row` is always a row's number in the store."""

    @property
    def form(self) -> Form:
        return self.store.facts["form"]

    def label(self, row: int) -> Label:
        return json.loads(self.store.row("label", row).tobytes())

    def labels(self) -> Iterator[Label]:
        """Of the rows that have one."""
        labels = (self.label(row) for row in self.rows)
        return (label for label in labels if label is not None)

    def example(self, row: int) -> dict[str, Any]:
        """What a prediction repeats of the row (`shown`), and a question's `windows`. Train has none."""
        return json.loads(self.store.row("example", row).tobytes())

    def sequences(self, column: str, row: int) -> list[np.ndarray]:
        """The row's `tokens` or `types`, a sequence at a time."""
        ends = self.store.row("lengths", row).cumsum()
        return np.split(self.store.row(column, row), ends[:-1])


def read_splits(
    settings: DataSettings, layout: TaskLayout, tokenizer: TextTokenizer, splits: Sequence[str], seed: int
) -> dict[str, TaskSplit]:
    """Reads, checks and tokenises `splits` (of train, dev and test), and says what was found. Safe on all ranks."""
    built = build_splits(LabelledBuilder(settings, tokenizer, layout), splits, seed)
    return {name: TaskSplit(name, split.store, split.rows) for name, split in built.items()}


class LabelledBuilder(RowBuilder[LabelledReader]):
    """A row's sequences are stored end to end, with their `lengths`. Its `whole_length` is that of the longest."""

    columns = {**COMMON_COLUMNS, "types": "B", "lengths": "i", "answer": "i", "cut": "B", "label": "B"}

    def __init__(self, settings: DataSettings, tokenizer: TextTokenizer, layout: TaskLayout) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.limits = {"max_length": layout.max_length}
        self._layout = layout
        self._row_tokenizer = RowTokenizer(layout, tokenizer)

    def cache_key(self) -> object:
        return asdict(self._layout)

    def reader(self, files: SplitFiles) -> LabelledReader:
        return LabelledReader(files, self.settings, self._layout.task, self._layout.label_separator)

    def write_rows(self, reader: LabelledReader, writer: RowWriter, examples: bool) -> dict[str, object]:
        for chunk in chunks(reader, _ROWS_AT_ONCE):
            tokenized = self._row_tokenizer.tokenize([row for _, row in chunk])
            for (where, row), inputs in zip(chunk, tokenized, strict=True):
                try:
                    self._write_row(writer, row, inputs, examples)
                except RowError as error:
                    reader.bad.add(where, error)
        return {"form": reader.form}

    def check_mix(self, stores: Mapping[str, RowStore]) -> None:
        origins = {store.facts["form"]: origin for origin, store in stores.items()}
        if len(origins) > 1:
            forms = " and ".join(f"{origin} has {_FORM_WORDS[form]}" for form, origin in origins.items())
            raise UserError(f"The sources cannot be mixed: {forms}. Give them all the same fields.")

    def describe_cuts(self, split: Split) -> str:
        count = int(split.store.column("cut")[split.rows].sum())
        return f"{counted(count, 'row')} lost the end of a text" if count else ""

    def _write_row(self, writer: RowWriter, row: TaskRow, inputs: list[TokenSequence], examples: bool) -> None:
        encoded = self._row_tokenizer.fit(row, inputs)
        example = {"shown": row.shown(), "windows": encoded.windows} if examples else None
        writer.add(
            tokens=np.concatenate([sequence.ids for sequence in encoded.sequences]).tolist(),
            types=np.concatenate([sequence.types for sequence in encoded.sequences]).tolist(),
            lengths=[len(sequence.ids) for sequence in encoded.sequences],
            whole_length=[max(len(sequence.ids) for sequence in inputs)],
            answer=[position for pair in encoded.answer_positions for position in pair],
            cut=[encoded.cut],
            label=json.dumps(row.label).encode(),
            identity=row_identity((row.first, row.others)),
            example=json.dumps(example, ensure_ascii=False).encode(),
        )
