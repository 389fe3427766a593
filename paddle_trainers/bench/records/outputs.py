"""Reads what else a training run leaves in its `output_dir`. Any of these files may be missing."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.run_files import FUSION_FILE, LOG_FILE, RESULTS_FILE
from paddle_trainers.storage import read_json_object


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray


def read_logged_curves(folder: Path | None) -> dict[str, Curve]:
    """A curve for each key of metrics.jsonl. A step logged again after a resume keeps its later value."""
    if folder is None:
        return {}
    logged: dict[str, dict[int, float]] = {}
    for event in read_json_lines(folder / LOG_FILE):
        step = event.pop("step", None)
        if not isinstance(step, int):
            continue
        for key, value in event.items():
            if value is None:
                value = math.nan
            if isinstance(value, int | float):
                logged.setdefault(key, {})[step] = value

    curves = {}
    for key, value_by_step in logged.items():
        steps = sorted(value_by_step)
        values = [value_by_step[step] for step in steps]
        curves[key] = Curve(np.array(steps, dtype=float), np.array(values, dtype=float))
    return curves


def read_final_results(folder: Path | None) -> dict[str, Any]:
    return _read_if_present(folder, RESULTS_FILE)


def read_fusion_attention(folder: Path | None) -> dict[str, Any]:
    """By each fusion's name: its `members`, and in `sites` its mean attention to each of them at each site."""
    return _read_if_present(folder, FUSION_FILE).get("fusions", {})


def read_json_lines(path: Path, stride: int = 1) -> Iterator[dict[str, Any]]:
    """Every `stride`th object of a JSON Lines file. A killed run can leave half a line, which is passed over."""
    for line in islice(_non_blank_lines(path), 0, None, stride):
        try:
            value = json.loads(line.decode("utf-8", "replace"))
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            yield value


def count_json_lines(path: Path) -> int:
    return sum(1 for _ in _non_blank_lines(path))


def _non_blank_lines(path: Path) -> Iterator[bytes]:
    if not path.is_file():
        return
    with path.open("rb") as lines:
        for line in lines:
            if line.strip():
                yield line


def _read_if_present(folder: Path | None, name: str) -> dict[str, Any]:
    if folder is None or not (folder / name).is_file():
        return {}
    return read_json_object(folder / name)
