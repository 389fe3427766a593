"""`score`: ROUGE and BLEU of predictions, in a file or in lists. Imports no Paddle."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from paddle_trainers.api.settings.given import given_in, typed_values
from paddle_trainers.config.sources import SourceSettings
from paddle_trainers.console import own_notices, progress
from paddle_trainers.data.io.fields import as_references, as_text
from paddle_trainers.data.io.files import read_records
from paddle_trainers.data.io.records import BadRows, RowError, column_name, quoted, read_options
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.metrics.text import TextScores

DEFAULT_TOKENIZER = "auto"
_FIELDS = ("output", "tgt", "references")


@dataclass(frozen=True)
class Scores:
    """What `score` returns. Each score is from 0 to 1, to 4 places.

    `rouge1`, `rouge2` and `rougel` are F scores against each row's best reference, averaged over the `rows`.
    `bleu4` is one figure for all rows. Compare scores only if `tokenizer` and `lowercase` are the same.
    """

    rouge1: float
    rouge2: float
    rougel: float
    bleu4: float
    rows: int
    tokenizer: str
    lowercase: bool


@own_notices()
def score(
    predictions: str | os.PathLike[str] | Iterable[str],
    references: Iterable[str | Sequence[str]] | None = None,
    *,
    tokenizer: str = DEFAULT_TOKENIZER,
    lowercase: bool = False,
    columns: Mapping[str, str] | None = None,
    data_format: str = SourceSettings.data_format,
    data_encoding: str | None = None,
    data_sheet: str | None = None,
) -> Scores:
    """Score predictions with ROUGE and BLEU.

        score("out/generated_output.json").rougel
        score(["a cat sat", "hello"], ["the cat sat", ["hello", "hi"]]).bleu4

    Args:
        predictions: A list of texts, or the path of a file whose rows have `output`, and `tgt` or `references`.
        references: For a list of predictions, each one's right answer, or a list of its right answers.
        tokenizer: How texts are split into words: "auto", or "legacy" for the scores of PaddleNLP's example.
        lowercase: Lower-case all text first.
        columns: The file's names for the fields, as {"output": "answer"}.
        data_format: How a text file is read: "auto", "json", "csv" or "text".
        data_encoding: The file's encoding, such as "gb18030". Detected if unset.
        data_sheet: The sheet to read, in a workbook where several hold data.
    """
    reading = {"columns": columns, "data_format": data_format, "data_encoding": data_encoding, "data_sheet": data_sheet}
    settings = SourceSettings(**typed_values(SourceSettings, given_in("the call of score", reading)))
    settings.check()
    scores = TextScores(tokenizer, lowercase)
    if isinstance(predictions, str | os.PathLike):
        if references is not None:
            raise UserError(
                "predictions is taken for a file, which holds its own references. To score one text, put it and its "
                "reference in a list each."
            )
        rows = _add_file(scores, os.fspath(predictions), settings)
    else:
        unused = [name for name in reading if settings.is_set(name)]
        if unused:
            raise UserError(f"{unused[0]} says how a file is read, and the predictions are a list. Remove it.")
        rows = _add_lists(scores, list(predictions), references)
    return Scores(**scores.result(), rows=rows, tokenizer=tokenizer, lowercase=lowercase)


def _add_lists(scores: TextScores, predictions: list[str], references: Iterable[str | Sequence[str]] | None) -> int:
    """Returns the number of rows."""
    if references is None or isinstance(references, str):
        raise UserError("A list of predictions needs a list of references, with one entry for each prediction.")
    entries = list(references)
    if len(entries) != len(predictions):
        raise UserError(
            f"predictions has {len(predictions):,} rows and references has {len(entries):,}. "
            "Give one entry a row in each."
        )
    for number, (output, entry) in enumerate(zip(predictions, entries, strict=True), 1):
        is_several = isinstance(entry, Iterable) and not isinstance(entry, str | Mapping)
        answers = list(entry) if is_several else [cast(str, entry)]  # `add` refuses what is no text
        if not answers:
            raise UserError(f"Row {number}: the list of references is empty. Give each row at least one.")
        scores.add(output, answers[0], answers)
    return len(predictions)


def _add_file(scores: TextScores, path: str, settings: SourceSettings) -> int:
    """Returns the number of rows."""
    columns = _columns(settings.columns or {})
    bad = BadRows()
    rows = 0
    with progress("score", None, "row") as bar:
        for source_row in read_records(path, columns.values(), read_options(settings), bad):
            try:
                row = _read_row(source_row.fields, columns)
            except RowError as error:
                bad.add(source_row.where, error)
            else:
                if not bad.count:  # After a bad row, the rest are only checked.
                    scores.add(row.output, row.tgt, row.references)
                rows += 1
            bar.update()
    bad.refuse("Give each row an output, and a tgt or references. --columns output=NAME names another column.")
    if not rows:
        raise UserError(f"{path} has no rows to score. Name a file of predictions, such as generated_output.json.")
    return rows


class _ScoredRow(NamedTuple):
    output: str
    tgt: str
    references: list[str] | None


def _required_text(fields: Mapping[str, object], column: str) -> str:
    if column not in fields:
        raise RowError(f"there is no field {column!r}; the row has {quoted(fields) or 'none'}")
    return as_text(fields[column], column)


def _read_row(fields: Mapping[str, object], columns: Mapping[str, str]) -> _ScoredRow:
    output = _required_text(fields, columns["output"])
    if "references" not in columns:
        return _ScoredRow(output, _required_text(fields, columns["tgt"]), None)
    listed = fields.get(columns["references"])
    # An output that repeats the cell shows that the cell is one answer, though it may look like a list.
    references = [output] if output.strip() and listed == output else as_references(listed, columns["references"])
    tgt = "" if references else _required_text(fields, columns["tgt"])
    return _ScoredRow(output, tgt, references)


def _columns(mapped: Mapping[str, str]) -> dict[str, str]:
    """The file's column for each field."""
    for name in mapped:
        if name not in _FIELDS:
            raise UserError(
                f"columns maps our fields to the names of your columns, and {name!r} is no field of score."
                f"{nearest(name, _FIELDS)} The fields are {', '.join(_FIELDS)}."
            )
    columns = {name: column_name(mapped.get(name, name)) for name in _FIELDS}
    if "references" not in mapped and columns["tgt"] == "references":  # the column is said to hold one text
        del columns["references"]
    return columns
