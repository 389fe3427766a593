"""`paddle-trainers score FILE`: ROUGE and BLEU of saved predictions."""

import argparse
import json
from typing import Any, NamedTuple

from paddle_trainers.console import progress
from paddle_trainers.data.io.fields import as_references, as_text
from paddle_trainers.data.io.files import read_records
from paddle_trainers.data.io.records import BadRows, RowError, quoted
from paddle_trainers.errors import UserError
from paddle_trainers.metrics.text import TOKENIZERS, TextScores

_FIELDS = ("output", "tgt", "references")


class _ScoredRow(NamedTuple):
    output: str
    tgt: str
    references: list[str] | None


def _required_text(fields: dict[str, Any], name: str) -> str:
    if name not in fields:
        raise RowError(f"there is no field {name!r}; the row has {quoted(fields) or 'none'}")
    return as_text(fields[name], name)


def _read_row(fields: dict[str, Any]) -> _ScoredRow:
    output = _required_text(fields, "output")
    references = as_references(fields.get("references"))
    tgt = "" if references else _required_text(fields, "tgt")
    return _ScoredRow(output, tgt, references)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("paddle-trainers score", description="Print ROUGE and BLEU as one JSON object.")
    parser.add_argument("file", help="rows of output, tgt and optional references, such as generated_output.json")
    parser.add_argument("--tokenizer", default="auto", metavar="T", help=f"{' or '.join(TOKENIZERS)} (default: auto)")
    parser.add_argument("--lowercase", action="store_true", help="lower-case all text first")
    args = parser.parse_args(argv)

    scores = TextScores(args.tokenizer, args.lowercase)
    bad = BadRows()
    rows = 0
    with progress("score", None, "row") as bar:
        for source_row in read_records(args.file, _FIELDS, bad=bad):
            try:
                row = _read_row(source_row.fields)
            except RowError as error:
                bad.add(source_row.where, error)
            else:
                if not bad.count:  # After a bad row, the rest are only checked.
                    scores.add(row.output, row.tgt, row.references)
                rows += 1
            bar.update()
    bad.refuse("Give each row an output, and a tgt or references.")
    if not rows:
        raise UserError(f"{args.file} has no rows to score. Name a file of predictions, such as generated_output.json.")
    print(json.dumps({**scores.result(), "rows": rows, "tokenizer": args.tokenizer, "lowercase": args.lowercase}))
    return 0
