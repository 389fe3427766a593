"""pred/, src/ and tgt/: a file for each client, with a line for each row. Imports no Paddle."""

import json
from pathlib import Path
from typing import Any

from paddle_trainers.federated.stored import LINE_FILE_FOLDERS
from paddle_trainers.storage import write_text

_SOURCE_FIELDS = ("text", "text_a", "text_b", "question")


def _texts(record: dict[str, Any]) -> dict[str, str]:
    if "output" in record:
        return {"pred": record["output"], "src": record["src"], "tgt": record["tgt"]}
    source = " ".join(record[name] for name in _SOURCE_FIELDS if name in record)
    answers = record.get("answers") or [""]
    return {"pred": record["prediction"], "src": source, "tgt": record.get("label") or answers[0]}


def write_line_files(records: Path, output_dir: Path, client: str) -> None:
    """Each run of white space, line breaks included, becomes one space."""
    with records.open(encoding="utf-8", newline="\n") as stream:
        rows = [_texts(json.loads(line)) for line in stream]
    for kind in LINE_FILE_FOLDERS:
        lines = [" ".join(row[kind].split()) + "\n" for row in rows]
        write_text(output_dir / kind / f"{client}.txt", "".join(lines))
