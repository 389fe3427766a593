"""`paddle-trainers score FILE`: ROUGE and BLEU of saved predictions."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from paddle_trainers.cli import options
from paddle_trainers.config.sources import SourceSettings
from paddle_trainers.console import progress
from paddle_trainers.data.io.fields import as_references, as_text
from paddle_trainers.data.io.files import read_records
from paddle_trainers.data.io.records import BadRows, RowError, column_name, quoted, read_options
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.metrics.text import TOKENIZERS, TextScores

_FIELDS = ("output", "tgt", "references")
_KEYS = ("columns", "data_format", "data_encoding", "data_sheet")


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


def main(argv: list[str]) -> int:
    parser = options.KeyParser("paddle-trainers score", "Print ROUGE and BLEU as one JSON object.")
    parser.add_argument("file", help="rows of output, tgt and optional references, such as generated_output.json")
    parser.add_argument("--tokenizer", default="auto", metavar="T", help=f"{' or '.join(TOKENIZERS)} (default: auto)")
    parser.add_argument("--lowercase", action="store_true", help="lower-case all text first")
    parser.add_keys(SourceSettings, _KEYS)
    args = parser.parse(argv)
    settings = SourceSettings(**options.flag_values(args, _KEYS))
    settings.check()
    columns = _columns(settings.columns or {})

    scores = TextScores(args.tokenizer, args.lowercase)
    bad = BadRows()
    rows = 0
    with progress("score", None, "row") as bar:
        for source_row in read_records(args.file, columns.values(), read_options(settings), bad):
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
        raise UserError(f"{args.file} has no rows to score. Name a file of predictions, such as generated_output.json.")
    print(json.dumps({**scores.result(), "rows": rows, "tokenizer": args.tokenizer, "lowercase": args.lowercase}))
    return 0
