"""Picks the best and the worst of a run's generated rows, for its report."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_trainers.bench.records.outputs import count_json_lines, read_json_lines
from paddle_trainers.metrics import compute_metrics

MAX_SCORED_ROWS = 1000
SHOWN_ROWS = 3
_MAX_CHARACTERS = 600


@dataclass(frozen=True)
class ShownRow:
    score: float
    src: str
    output: str
    reference: str  # the closest to the output
    num_references: int


@dataclass(frozen=True)
class BestAndWorst:
    total: int  # rows in the file
    scored: int
    best: list[ShownRow]
    worst: list[ShownRow]


@dataclass(frozen=True)
class _ScoredSample:
    score: float
    src: str
    output: str
    references: list[str]


@dataclass(frozen=True)
class _RougeL:
    tokenizer: str
    lowercase: bool

    def score(self, output: str, references: list[str]) -> float:
        scores = compute_metrics(
            [output], references[:1], references=[references], tokenizer=self.tokenizer, lowercase=self.lowercase
        )
        return scores["rougel"]


def best_and_worst(path: Path, results: Mapping[str, object]) -> BestAndWorst | None:
    """The rows with the highest and lowest ROUGE-L, of at most MAX_SCORED_ROWS evenly spaced ones.

    `results` is the run's all_results.json, which says how it scored text. None if there is no row.
    """
    metric = _RougeL(str(results.get("metric_tokenizer") or "auto"), bool(results.get("metric_lowercase")))
    total = count_json_lines(path)
    stride = max(math.ceil(total / MAX_SCORED_ROWS), 1)
    rows = [_score_row(row, metric) for row in read_json_lines(path, stride)]
    if not rows:
        return None
    rows.sort(key=lambda row: row.score, reverse=True)

    num_best = min(SHOWN_ROWS, math.ceil(len(rows) / 2))
    others_from_worst = list(reversed(rows[num_best:]))
    return BestAndWorst(
        total=total,
        scored=len(rows),
        best=[_show_row(row, metric) for row in rows[:num_best]],
        worst=[_show_row(row, metric) for row in others_from_worst[:SHOWN_ROWS]],
    )


def _score_row(row: dict[str, Any], metric: _RougeL) -> _ScoredSample:
    output = _as_text(row.get("output", ""))
    stored_references = row.get("references") or [row.get("tgt", "")]
    references = [_as_text(reference) for reference in stored_references]
    return _ScoredSample(metric.score(output, references), _as_text(row.get("src", "")), output, references)


def _show_row(row: _ScoredSample, metric: _RougeL) -> ShownRow:
    closest = max(row.references, key=lambda reference: metric.score(row.output, [reference]))
    return ShownRow(row.score, _shorten(row.src), _shorten(row.output), _shorten(closest), len(row.references))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shorten(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]} […] {text[-half:]}"
