"""Takes the pauses of lockstep out of the times that a job reported.

A job is paused just after it prints a step line. Whether its own clock counts that pause towards the next step depends
on where it was, and shows in how the reported time compares with the time for which it really ran.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object, write_json
from paddle_trainers.timing import PHASES

FORMAT_VERSION = 1
_SUFFIX = ".pauses.json"
_CLOCK_SLACK = 0.001  # seconds by which a job's clock may see a pause as shorter than we do
# A turn also holds logging, and the time until its line is seen.
_LEAST_TIMED_SHARE = 0.6
_MOST_TIMED_SHARE = 1.2
_TURN_SLACK = 0.015

Pauses = Mapping[int, float]  # the seconds of pause that a step's reported time includes


class Turn(NamedTuple):
    """After a `pause`, the job ran for `seconds` and reached `step`."""

    pause: float
    seconds: float
    step: int


def counted_pauses(run: MeasuredRun, turns: Sequence[Turn]) -> Pauses | None:
    """None if the reported times are not those of these turns, with or without their pauses."""
    steps = run.columns["step"]
    reported = run.columns["seconds"] * _steps_covered(run)
    pauses = {}
    fits = []
    for before, turn in pairwise(turns):
        within = (steps > before.step) & (steps <= turn.step)
        seconds = reported[within].sum()
        long_enough = steps[within & (reported > turn.pause)]
        if seconds > turn.seconds + turn.pause / 2 and long_enough.size:
            pauses[int(long_enough[0])] = turn.pause
            seconds -= turn.pause
        least = _LEAST_TIMED_SHARE * turn.seconds - _TURN_SLACK
        fits.append(least <= seconds <= _MOST_TIMED_SHARE * turn.seconds + _TURN_SLACK)
    return pauses if sum(fits) > len(fits) / 2 else None


def without_pauses(run: MeasuredRun, pauses: Pauses) -> MeasuredRun:
    """A pause comes early in its step, so it lies in the first phase that is long enough to hold it."""
    if not pauses:
        return run
    columns = dict(run.columns)
    left = np.array([pauses.get(int(step), 0.0) for step in columns["step"]]) / _steps_covered(run)
    columns["seconds"] = columns["seconds"] - left
    for name in PHASES:
        if name in columns:
            holds_it = columns[name] > left - _CLOCK_SLACK
            columns[name] = np.maximum(columns[name] - left * holds_it, 0)
            left = np.where(holds_it, 0, left)
    return replace(run, columns=columns)


def _steps_covered(run: MeasuredRun) -> np.ndarray:
    """A log's line has the mean of the steps since the line before it."""
    steps = run.columns["step"]
    return np.diff(steps, prepend=steps[0] - 1)


def store_pauses(log: Path, pauses: Pauses) -> None:
    """Beside the log, which stays as the job wrote it."""
    write_json(log.with_suffix(_SUFFIX), {"format_version": FORMAT_VERSION, "seconds": dict(pauses)})


def stored_pauses(log: Path) -> Pauses:
    path = log.with_suffix(_SUFFIX)
    if not path.is_file():
        return {}
    stored = read_json_object(path)
    try:
        if stored["format_version"] != FORMAT_VERSION:
            raise ValueError("another format_version")
        return {int(step): float(seconds) for step, seconds in stored["seconds"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a list of pauses in format {FORMAT_VERSION} ({error}). Run again.") from error
