"""Files to labelled rows: which shape a file's columns have, and what the rows of all shapes have in common."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.io.fields import as_text, is_blank
from paddle_trainers.data.io.files import PLAIN_TEXT, read_records
from paddle_trainers.data.io.records import (
    BadRows,
    RowError,
    SourceRow,
    column_name,
    named_fields,
    quoted,
    read_options,
)
from paddle_trainers.data.labelled.records import Form, TaskRow
from paddle_trainers.data.labelled.shapes import ALSO_CALLED, SHAPES, LabelledShape, LabelOptions
from paddle_trainers.data.reading import SAMPLE_ROWS, SplitFiles, SplitReader
from paddle_trainers.errors import UserError, nearest

_SQUAD_LEVELS = ("data", "paragraphs", "qas")


class LabelledReader(SplitReader[TaskRow]):
    no_target_reason = "no label"

    def __init__(self, files: SplitFiles, settings: DataSettings, task: str, label_separator: str | None) -> None:
        super().__init__(files, settings)
        self._task = task
        self._label_separator = label_separator
        self.form: Form | None = None  # of the rows, once a file has been opened

    def open(self, path: Path) -> "LabelledFile":
        file = LabelledFile(path, self._task, self.settings, self._label_separator, self.bad)
        if self.form not in (None, file.shape.form):
            raise UserError(
                f"{path} has other fields than {self.files.paths[0]}. Give all files of a split the same ones."
            )
        self.form = file.shape.form
        return file

    def check_usable(self, kept_rows: int) -> None:
        if self.untargeted.count and not kept_rows and not self.bad.count:
            raise UserError(
                f"No row of {self.files.paths[0]} has a label ({self.formats[0]}). Add labels, or say with columns "
                "which field holds them. Rows without labels serve only do_predict."
            )
        super().check_usable(kept_rows)


class LabelledFile:
    """A data file as (place, row) pairs, to be iterated once. Rows that say nothing usable go to `bad`."""

    def __init__(self, path: Path, task: str, settings: DataSettings, separator: str | None, bad: BadRows) -> None:
        self._task = task
        self._bad = bad
        shapes = [shape for shape in SHAPES if task in shape.tasks]
        mapped = {name: column_name(column) for name, column in (settings.columns or {}).items()}
        spellings = _spellings(task, shapes, mapped)

        records = read_records(path, list(chain.from_iterable(spellings.values())), read_options(settings), bad)
        rows = self._flat_rows(records)
        sample = list(islice(rows, SAMPLE_ROWS))
        self._rows = chain(sample, rows)
        present = list(dict.fromkeys(name for _, fields in sample for name in fields))
        if not present:
            bad.refuse()
            raise UserError(f"{path} has no rows.")

        if records.format == PLAIN_TEXT:
            spellings["text"] = ("text",)
        found = _found_columns(spellings, present)
        fitting = [shape for shape in shapes if found.keys() >= set(shape.inputs)]
        if not fitting:
            wanted = ", or ".join(" and ".join(shape.inputs) for shape in shapes)
            raise UserError(
                f"{path} has the fields {quoted(present)}, and {task} needs {wanted}. Rename them, or say which is "
                f'which, as columns={{"{shapes[-1].inputs[0]}": ...}}.'
            )
        # A shape that `columns` names comes first, then one that accounts for more of the file's columns.
        self.shape = max(fitting, key=lambda shape: (bool(mapped.keys() & shape.inputs), len(shape.inputs)))
        self.has_target_column = any(name in found for name in self.shape.targets)

        self._columns = {name: found.get(name, name) for name in self.shape.fields}
        if "label" in found and "score" in found:
            prefers_score = "score" in mapped or task == "embedding"
            self._columns.pop("label" if prefers_score else "score", None)
        self.options = LabelOptions(task, separator, scored="score" in found and "score" in self._columns)

        unused = [name for name in present if name != "id" and name not in self._columns.values()]
        self.description = records.description
        if unused:
            self.description += f", unused columns {quoted(unused, 8)}"

    def __iter__(self) -> Iterator[tuple[str, TaskRow]]:
        for where, values in self._rows:
            try:
                row = self._read(values)
            except RowError as error:
                self._bad.add(where, error)
            else:
                yield where, row

    def _read(self, values: Mapping[str, object]) -> TaskRow:
        fields = {name: values[column] for name, column in self._columns.items() if column in values}
        row = self.shape.convert(fields, self.options)
        row_id = values.get("id")
        if not is_blank(row_id):
            row.id = row_id if type(row_id) is int else as_text(row_id, "id")
        return row

    def _flat_rows(self, records: Iterable[SourceRow]) -> Iterator[tuple[str, Mapping[str, object]]]:
        for record in records:
            try:
                rows = list(_squad_questions(record.fields, {})) if self._task == "span_qa" else [record.fields]
            except RowError as error:
                self._bad.add(record.where, error)
                continue
            for number, fields in enumerate(rows, 1):
                where = f"{record.where}, question {number}" if len(rows) > 1 else record.where
                yield where, fields


def likely_task(path: Path, settings: DataSettings) -> str | None:
    """The task whose inputs and labels the file has, if any. Two texts with a score are taken to be for embedding."""
    for task in dict.fromkeys(shape.tasks[0] for shape in SHAPES):
        with suppress(UserError):
            file = LabelledFile(path, task, settings, None, BadRows())
            if file.has_target_column:
                return "embedding" if file.shape.form == "pair" and file.options.scored else task
    return None


def _spellings(task: str, shapes: Sequence[LabelledShape], mapped: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """For each of the shapes' fields, the columns that may hold it."""
    names = list(dict.fromkeys(name for shape in shapes for name in shape.fields))
    unknown = [name for name in mapped if name not in names]
    if unknown:
        raise UserError(
            f"columns maps our fields to the names of your columns, and {unknown[0]!r} is no field of {task}."
            f"{nearest(unknown[0], names)} The fields are {', '.join(names)}."
        )
    return {name: (mapped[name],) if name in mapped else (name, *ALSO_CALLED.get(name, ())) for name in names}


def _found_columns(spellings: Mapping[str, Sequence[str]], present: Sequence[str]) -> dict[str, str]:
    """The column of each field that the file has."""
    found = {}
    for name, candidates in spellings.items():
        columns = [column for column in candidates if column and column in present]
        if columns:
            found[name] = columns[0]
    return found


def _squad_questions(fields: Mapping[str, object], shared: Mapping[str, object]) -> Iterator[Mapping[str, object]]:
    """A SQuAD file nests questions in paragraphs, and those in articles. Any other row comes as it is."""
    levels = [fields.get(name) for name in _SQUAD_LEVELS]
    nested = [items for items in levels if isinstance(items, list)]
    if not nested:
        yield {**shared, **fields}
        return
    if "context" in fields:
        shared = {"context": fields["context"]}
    for item in nested[0]:
        yield from _squad_questions(named_fields(item), shared)
