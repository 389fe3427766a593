"""`paddle-trainers score FILE`: ROUGE and BLEU of saved predictions."""

import argparse
import json
from contextlib import suppress
from typing import Any

from paddle_trainers.console import progress
from paddle_trainers.data.io.files import read_records
from paddle_trainers.data.io.records import BadRows, RowError, kind_of, quoted
from paddle_trainers.errors import UserError
from paddle_trainers.metrics.text import TOKENIZERS, TextScores

_FIELDS = ("output", "tgt", "references")


def _text(value: Any, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, float)):
        raise RowError(f"{name} must be text, not {kind_of(value)}")
    return str(value)


def _references(value: Any) -> list[str]:
    """A list of texts. A table's cell holds a JSON list, or one reference as it is."""
    if value is None or value == "":
        return []
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(value), list):
                value = parsed
    return [_text(item, "each of the references") for item in (value if isinstance(value, list) else [value])]


def _row(fields: dict[str, Any]) -> tuple[str, str, list[str]]:
    references = _references(fields.get("references"))
    for name in ("output",) if references else ("output", "tgt"):
        if name not in fields:
            raise RowError(f"there is no field {name!r}; the row has {quoted(fields) or 'none'}")
    return _text(fields["output"], "output"), "" if references else _text(fields["tgt"], "tgt"), references


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("paddle-trainers score", description="Print ROUGE and BLEU as one JSON object.")
    parser.add_argument("file", help="rows of output, tgt and optional references, such as generated_output.json")
    parser.add_argument("--tokenizer", default="auto", metavar="T", help=f"{' or '.join(TOKENIZERS)} (default: auto)")
    parser.add_argument("--lowercase", action="store_true", help="lower-case all text first")
    args = parser.parse_args(argv)

    scores, bad, rows = TextScores(args.tokenizer, args.lowercase), BadRows(), 0
    with progress("score", None, "row") as bar:
        for record in read_records(args.file, _FIELDS, bad=bad):
            try:
                row = _row(record.fields)
            except RowError as error:
                bad.add(record.where, error)
            else:
                if not bad.count:
                    scores.add(*row)
                rows += 1
            bar.update()
    bad.refuse("Give each row an output, and a tgt or references.")
    if not rows:
        raise UserError(f"{args.file} has no rows to score. Name a file of predictions, such as generated_output.json.")
    print(json.dumps({**scores.result(), "rows": rows, "tokenizer": args.tokenizer, "lowercase": args.lowercase}))
    return 0
