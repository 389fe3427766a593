"""The table of scores and the few predicted rows that a run ends with."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

from paddle_trainers.callbacks.run_log import scores_of
from paddle_trainers.console import printable, say

_CELL_WIDTH = 12
_ROWS_SHOWN = 3
_CHARACTERS_SHOWN = 300
_INPUT_FIELDS = ("src", "text", "text_a", "text_b", "query", "question")
_OUTPUT_FIELDS = ("output", "prediction", "similarity", "scores", "embedding")
_LABEL_FIELDS = ("tgt", "label", "labels", "answers")


def print_scores(before: dict[str, Any], dev: dict[str, Any], test: dict[str, Any]) -> None:
    """Each argument holds metrics under their full names, and is empty if there was no such evaluation."""
    columns = {"before": _scores(before, "eval_")}
    columns["after" if columns["before"] else "dev"] = _scores(dev, "eval_")
    columns["test"] = _scores(test, "test_")
    columns = {title: scores for title, scores in columns.items() if scores}
    if not columns:
        return
    names = list(dict.fromkeys(name for scores in columns.values() for name in scores))
    width = max(_CELL_WIDTH, *map(len, names))
    say("\n" + " " * width + "".join(title.rjust(_CELL_WIDTH) for title in columns))
    for name in names:
        say(name.ljust(width) + "".join(_cell(scores.get(name)) for scores in columns.values()))


def _scores(metrics: dict[str, Any], prefix: str) -> dict[str, float]:
    return {name.removeprefix(prefix): value for name, value in scores_of(metrics).items() if name.startswith(prefix)}


def _cell(score: float | None) -> str:
    if score is None:
        return " " * _CELL_WIDTH
    text = f"{score:.4f}" if score < 1e6 else f"{score:.4g}"
    return text.rjust(_CELL_WIDTH)


def print_records(path: Path) -> None:
    """The first few of the records that an evaluation wrote, if it wrote any."""
    if not path.exists():
        return
    with path.open(encoding="utf-8") as stream:
        records = [json.loads(line) for line in islice(stream, _ROWS_SHOWN)]
    for record in records:
        keys = [key for key in _INPUT_FIELDS + _OUTPUT_FIELDS + _LABEL_FIELDS if key in record]
        width = max(map(len, keys), default=0)
        say("\n" + "\n".join(f"{key:>{width}}  {_shown(record[key])}" for key in keys))


def _shown(value: object) -> str:
    text = printable(str(value))
    # A log parser takes any line with these words for a step.
    text = text.replace("loss:", "loss :").replace("ips:", "ips :")
    return text if len(text) <= _CHARACTERS_SHOWN else text[:_CHARACTERS_SHOWN] + "..."
