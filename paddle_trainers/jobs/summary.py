"""The table of scores and the few generated rows that a run ends with."""

import json
from itertools import islice
from typing import Any

from paddle_trainers.callbacks.run_log import scores_of
from paddle_trainers.console import printable, say

_ROWS_SHOWN, _CHARACTERS_SHOWN = 3, 300
_FIELDS_SHOWN = (
    *("src", "text", "text_a", "text_b", "query", "question"),
    *("output", "prediction", "similarity", "scores", "embedding"),
    *("tgt", "label", "labels", "answers"),
)


def _scores(results: dict[str, Any], prefix: str) -> dict[str, float]:
    return {name.removeprefix(prefix): value for name, value in scores_of(results).items() if name.startswith(prefix)}


def _shown(value: Any) -> str:
    text = printable(str(value))
    # A log parser takes any line with these words for a step.
    text = text.replace("loss:", "loss :").replace("ips:", "ips :")
    return text if len(text) <= _CHARACTERS_SHOWN else text[:_CHARACTERS_SHOWN] + "..."


def print_summary(results: dict[str, Any], at_start: dict[str, Any], trainer: Any, args: Any) -> None:
    columns = {"before": _scores(at_start, "eval_")}
    columns["after" if columns["before"] else "dev"] = _scores(results, "eval_") if args.do_eval else {}
    columns["test"] = _scores(results, "test_") if args.do_predict else {}
    if columns := {title: scores for title, scores in columns.items() if scores}:
        width = max(12, *(len(name) for scores in columns.values() for name in scores))
        say(f"\n{'':<{width}}" + "".join(f"{title:>12}" for title in columns))
        for name in dict.fromkeys(name for scores in columns.values() for name in scores):
            cells = (
                f"{scores[name]:>12.4{'f' if scores[name] < 1e6 else 'g'}}" if name in scores else " " * 12
                for scores in columns.values()
            )
            say(f"{name:<{width}}{''.join(cells)}")
    path = trainer.record_file("eval" if args.do_eval else "test")
    if (args.do_eval or args.do_predict) and path and path.exists():
        with path.open(encoding="utf-8") as stream:
            for record in map(json.loads, islice(stream, _ROWS_SHOWN)):
                keys = [key for key in _FIELDS_SHOWN if key in record]
                say("\n" + "\n".join(f"{key:>{max(map(len, keys))}}  {_shown(record[key])}" for key in keys))
    say("")
