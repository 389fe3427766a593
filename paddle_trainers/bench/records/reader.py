"""Reads benchmark.json."""

from pathlib import Path
from typing import Any, cast

import numpy as np

from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.bench.records.schema import FORMAT_VERSION, RECORD_NAME, RecordHeader
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object
from paddle_trainers.timing import PHASES


def read_record(path: Path) -> MeasuredRun:
    stored = read_json_object(path)
    version = stored.get("format_version")
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} is not a {RECORD_NAME} of format {FORMAT_VERSION} (its format_version is {version!r}). "
            "Name another file, or upgrade paddle-trainers if a newer one wrote it."
        )
    try:
        return _parse_record(path, stored)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}: {error}). Run the job again.") from error


def _parse_record(path: Path, stored: dict[str, Any]) -> MeasuredRun:
    """Checks the fields that every comparison needs. The others may be missing, so they are read with `get`."""
    steps = stored.pop("steps")
    columns = {name: np.array(values, dtype=float) for name, values in steps.items()}
    columns["rows"] = columns["rows"] / int(stored["ranks"])
    if not _columns_are_complete(columns) or not _descriptions_are_complete(stored):
        raise ValueError("its steps or descriptions are incomplete")

    peak_memory_mb = float(stored["peak_memory_mb"] or 0)
    return MeasuredRun(path, columns, int(stored["warmup_steps"]), peak_memory_mb or None, cast(RecordHeader, stored))


def _columns_are_complete(columns: dict[str, np.ndarray]) -> bool:
    required = np.stack([columns[name] for name in ("step", "seconds", "rows", *PHASES)])
    same_length = all(column.ndim == 1 and column.shape == columns["loss"].shape for column in columns.values())
    return bool(same_length and np.isfinite(required).all() and (columns["seconds"] > 0).all())


def _descriptions_are_complete(stored: dict[str, Any]) -> bool:
    return all(isinstance(stored[name], dict) for name in ("workload", "machine", "versions", "config"))
