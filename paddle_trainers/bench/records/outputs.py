"""Reads what a training run leaves in its folder, for the report: logged curves, scores and generated rows."""

import json
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.storage import read_json_object

GENERATED_FILES = {"generated_output.json": "Evaluation", "test_output.json": "Test"}
FUSION_FILE = "fusion_attention.json"
MOST_SCORED_ROWS = 1000
SHOWN_ROWS = 3
_MOST_CHARACTERS = 600


def logged_curves(folder: Path | None) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Steps and values for each key of metrics.jsonl. A step logged again after a resume keeps its later value."""
    curves: dict[str, dict[int, float]] = {}
    for event in _objects(folder / "metrics.jsonl") if folder else ():
        if isinstance(step := event.pop("step", None), int):
            for key, value in event.items():
                if value is None or isinstance(value, int | float):
                    curves.setdefault(key, {})[step] = math.nan if value is None else value
    arrays = {key: np.array(sorted(points.items()), dtype=float).T for key, points in curves.items()}
    return {key: (array[0], array[1]) for key, array in arrays.items()}


def final_results(folder: Path | None) -> dict[str, Any]:
    path = folder / "all_results.json" if folder else None
    return read_json_object(path) if path and path.is_file() else {}


def fusion_tables(folder: Path | None) -> dict[str, list[list[str]]]:
    """For each fusion, its mean attention to each member at each site, under a row of headings."""
    path, tables = folder / FUSION_FILE if folder else None, {}
    for name, fusion in read_json_object(path).get("fusions", {}).items() if path and path.is_file() else ():
        rows = ([site.replace("_", " "), *(f"{x:.1%}" for x in weights)] for site, weights in fusion["sites"].items())
        tables[name] = [["layer", *fusion["members"]], *rows]
    return tables


def best_and_worst(path: Path, results: dict[str, Any]) -> dict[str, Any] | None:
    """The rows with the highest and lowest ROUGE-L, of at most MOST_SCORED_ROWS evenly spaced ones."""
    if not path.is_file():
        return None
    from paddle_trainers.metrics import compute_metrics

    with path.open("rb") as lines:
        total = sum(1 for line in lines if line.strip())
    rules = {
        "tokenizer": results.get("metric_tokenizer") or "auto",
        "lowercase": results.get("metric_lowercase", False),
    }

    def score(output: str, references: list[str]) -> float:
        return compute_metrics([output], references[:1], references=[references], **rules)["rougel"]

    scored = []
    for row in _objects(path, stride=math.ceil(total / MOST_SCORED_ROWS) or 1):
        output, references = _text(row.get("output", "")), [*map(_text, row.get("references") or [row.get("tgt", "")])]
        scored.append((score(output, references), _text(row.get("src", "")), output, references))
    if not scored:
        return None
    scored.sort(key=lambda row: -row[0])

    def shown(rougel: float, src: str, output: str, references: list[str]) -> dict[str, Any]:
        closest = max(references, key=lambda reference: score(output, [reference]))
        texts = {"src": _shortened(src), "output": _shortened(output), "reference": _shortened(closest)}
        return {"score": rougel, "references": len(references), **texts}

    best = scored[: min(SHOWN_ROWS, math.ceil(len(scored) / 2))]
    worst = scored[len(best) :][::-1][:SHOWN_ROWS]
    return {
        "total": total,
        "scored": len(scored),
        "best": [shown(*row) for row in best],
        "worst": [shown(*row) for row in worst],
    }


def _objects(path: Path, stride: int = 1) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines file, if it is there. A killed run can leave half a line, which is passed over."""
    if not path.is_file():
        return
    with path.open("rb") as lines:
        for line in islice(filter(bytes.strip, lines), 0, None, stride):
            try:
                value = json.loads(line.decode("utf-8", "replace"))
            except (ValueError, RecursionError):
                continue
            if isinstance(value, dict):
                yield value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
