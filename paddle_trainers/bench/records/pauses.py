"""Takes the pauses of lockstep out of the times that a job reported.

A job is paused just after it prints a step line. Whether its own clock counts that pause towards the next step depends
on where it was, and shows in how the reported time compares with the time for which it really ran.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object, write_json
from paddle_trainers.timing import PHASES

FORMAT_VERSION = 1
_SUFFIX = ".pauses.json"
_REST = "rest"  # of a step, after the phases that the job tells apart
_CLOCK_SLACK = 0.001  # seconds by which a job's clock may see a pause as shorter than we do
# A turn also holds logging, and a line is seen a little late.
_LEAST_TIMED_SHARE = 0.6
_MOST_TIMED_SHARE = 1.2
_TURN_SLACK = 0.015


class Pause(NamedTuple):
    seconds: float
    after: float = 0.0  # seconds since the step line before it. A job that then slept was not paused until it woke.


Pauses = Mapping[int, Pause]  # by the step whose reported time includes it


class Turn(NamedTuple):
    """From the line before to that of `step`, the job ran for `seconds` and had one `pause`."""

    pause: Pause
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
        pause = turn.pause
        long_enough = steps[within & (reported > pause.seconds)]
        if seconds > turn.seconds + pause.seconds / 2 and long_enough.size:
            pauses[int(long_enough[0])] = pause
            seconds -= pause.seconds
        least = _LEAST_TIMED_SHARE * turn.seconds - _TURN_SLACK
        fits.append(least <= seconds <= _MOST_TIMED_SHARE * turn.seconds + _TURN_SLACK)
    return pauses if sum(fits) > len(fits) / 2 else None


def without_pauses(run: MeasuredRun, pauses: Pauses) -> MeasuredRun:
    if not pauses:
        return run
    columns = {name: column.copy() for name, column in run.columns.items()}
    for index, covered in enumerate(_steps_covered(run)):
        pause = pauses.get(int(columns["step"][index]))
        if pause is None:
            continue
        phases: dict[str, float] = {name: columns[name][index] * covered for name in PHASES if name in columns}
        phases[_REST] = columns["seconds"][index] * covered - sum(phases.values())
        phase = _paused_phase(phases, pause)
        columns["seconds"][index] -= pause.seconds / covered
        if phase != _REST:
            columns[phase][index] = max(phases[phase] - pause.seconds, 0) / covered
    return replace(run, columns=columns)


def _paused_phase(phases: Mapping[str, float], pause: Pause) -> str:
    """The first that is long enough to hold the pause, and was not over when that began."""
    ends = dict(zip(phases, accumulate(phases.values()), strict=True))
    long_enough = [name for name, seconds in phases.items() if seconds > pause.seconds - _CLOCK_SLACK]
    not_over = [name for name in long_enough if ends[name] > pause.after + pause.seconds / 2]
    return (not_over or long_enough or [_REST])[0]


def _steps_covered(run: MeasuredRun) -> np.ndarray:
    """A log's line has the mean of the steps since the line before it."""
    steps = run.columns["step"]
    return np.diff(steps, prepend=steps[0] - 1)


def store_pauses(log: Path, pauses: Pauses) -> None:
    """Beside the log, which stays as the job wrote it."""
    seconds = {step: pause.seconds for step, pause in pauses.items()}
    after = {step: pause.after for step, pause in pauses.items()}
    write_json(log.with_suffix(_SUFFIX), {"format_version": FORMAT_VERSION, "seconds": seconds, "after": after})


def stored_pauses(log: Path) -> Pauses:
    path = log.with_suffix(_SUFFIX)
    if not path.is_file():
        return {}
    stored = read_json_object(path)
    try:
        if stored["format_version"] != FORMAT_VERSION:
            raise ValueError("another format_version")
        after = stored.get("after", {})
        return {
            int(step): Pause(float(seconds), float(after.get(step, 0))) for step, seconds in stored["seconds"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a list of pauses in format {FORMAT_VERSION} ({error}). Run again.") from error
