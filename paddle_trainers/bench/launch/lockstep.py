"""Keeps several jobs alive, and lets them take steps in turns, so that the machine's drift hits them all alike.

One job runs at a time. When it has printed a step line, all its processes get SIGSTOP, and the next job's get SIGCONT.
"""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import psutil

from paddle_trainers.bench.launch.process import RANK_LOGS, Job, JobCommand
from paddle_trainers.bench.launch.step_watch import StepWatch
from paddle_trainers.bench.launch.watchdog import Watchdog
from paddle_trainers.bench.records.pauses import Pause, Turn, counted_pauses, store_pauses, without_pauses
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.bench.records.schema import LOCKSTEP_VARIABLE
from paddle_trainers.bench.records.writer import rewrite_times
from paddle_trainers.cgroups import group_limit

_POLL_SECONDS = 0.002
_SEARCH_SECONDS = 0.05  # between searches for the files that a starting job prints to
_LEAST_PAUSED_SHARE = 0.7  # of a job's step lines
_MEMORY_GROWTH = 1.3  # after the first step
# A job that takes this much longer than another to start is taken to wait for something that the other holds.
_START_FACTOR = 5
_LEAST_START_SECONDS = 60


class NotInLockstep(Exception):
    """The message completes "not in lockstep, since ..."."""


class PlannedRun(NamedTuple):
    command: JobCommand
    folder: Path


class PacedJob:
    """A job, and the turns that it has had."""

    def __init__(self, planned: PlannedRun, watchdog: Watchdog, timeout: float | None) -> None:
        environment = {
            LOCKSTEP_VARIABLE: "1",
            "PYTHONUNBUFFERED": "1",
            # Two launchers that shared a log folder would each print both jobs' lines.
            "PADDLE_LOG_DIR": str(planned.folder.absolute() / RANK_LOGS),
            **planned.command.environment,
        }
        self.job = Job(replace(planned.command, environment=environment), planned.folder, watchdog)
        self.watch = StepWatch(self.job.log, self.job.tree)
        self.turns: list[Turn] = []
        self._timeout = timeout
        self._resumed = time.monotonic()
        self._paused = self._resumed
        self._searched = -math.inf
        # Moments on a clock that stands while the job is paused:
        self._ran_at_pause = 0.0
        self._ran_at_line = 0.0  # when its newest step line was seen
        self._ran_at_turn_line = 0.0  # and the line that ended its last turn

    @property
    def step(self) -> int:
        return self.turns[-1].step if self.turns else -1

    @property
    def running_seconds(self) -> float:
        """Of a job whose turn it is: the time since its start, without its pauses."""
        return self._ran_at_pause + time.monotonic() - self._resumed

    def resume(self) -> None:
        self._resumed = time.monotonic()
        self.job.tree.resume()

    def poll(self) -> bool:
        """Returns whether the turn is over: the job has ended, or is now paused after a new step."""
        if not self.turns and time.monotonic() > self._searched + _SEARCH_SECONDS:
            self._searched = time.monotonic()
            self.watch.find_files()
        ran = self.running_seconds
        self._read_lines(ran)
        if self._timeout is not None and ran > self._timeout:
            self.job.give_up(self._timeout)
        if self.job.has_ended():
            self._note_turn(ran)  # its last step may have counted a pause too
            return True
        # A sleep would run out during the pause, and so cost the job nothing.
        if self.watch.step == self.step or not self.job.tree.is_computing():
            return False
        self._pause()
        return True

    def _pause(self) -> None:
        moment = self.job.tree.pause()
        ran = self._ran_at_pause + moment - self._resumed
        self._note_turn(ran)
        self._ran_at_pause = ran
        self._paused = moment

    def _read_lines(self, ran: float) -> None:
        step = self.watch.step
        self.watch.read()
        if self.watch.step > step:
            self._ran_at_line = ran

    def _note_turn(self, ran: float) -> None:
        self._read_lines(ran)
        if self.watch.step == self.step:
            return
        pause = Pause(self._resumed - self._paused, after=self._ran_at_pause - self._ran_at_turn_line)
        self.turns.append(Turn(pause, self._ran_at_line - self._ran_at_turn_line, self.watch.step))
        self._ran_at_turn_line = self._ran_at_line

    def read(self) -> MeasuredRun:
        """Of a job that has ended. The pauses are taken out of the run, and out of what is stored of it."""
        run = self.job.read()
        if self.watch.lines == 1:
            raise NotInLockstep("a job prints only one step line, where logging_steps=1 would give one a step")
        if len(self.turns) < max(_LEAST_PAUSED_SHARE * self.watch.lines, 2):
            raise NotInLockstep("a job buffers its step lines, or does not compute its steps on this machine")
        pauses = counted_pauses(run, self.turns)
        if pauses is None:
            raise NotInLockstep("the times that a job reports are not those for which it ran")
        run = without_pauses(run, pauses)
        if pauses and run.record:
            rewrite_times(run)
        elif pauses:
            store_pauses(run.source, pauses)
        return run

    def close(self) -> None:
        self.job.close()
        self.watch.close()


def run_in_lockstep(
    planned: Mapping[str, PlannedRun], watchdog: Watchdog, timeout: float | None, *, one_by_one: bool, keep_going: bool
) -> dict[str, PacedJob]:
    """Takes the jobs in the order given, and returns them closed. A failure ends the others, unless we `keep_going`.

    They start together and so run side by side up to their first step lines, or `one_by_one`, which also shows
    whether they can live together. `timeout` counts a job's own turns alone.
    """
    jobs: dict[str, PacedJob] = {}

    def has_failed() -> bool:
        return not keep_going and any(paced.job.has_failed for paced in jobs.values())

    with ExitStack() as stack:
        for label, run in planned.items():
            earlier = _alive(jobs)
            if one_by_one:
                _require_memory(earlier)
            jobs[label] = PacedJob(run, watchdog, timeout)
            stack.callback(jobs[label].close)
            if one_by_one:
                _await_start(jobs[label], earlier)
            if has_failed():
                return jobs
        _finish_turns([paced for paced in _alive(jobs) if not paced.turns])
        _require_own_files(_alive(jobs))

        while _alive(jobs) and not has_failed():
            behind = min(_alive(jobs), key=lambda paced: paced.step)
            behind.resume()
            _finish_turns([behind])
    return jobs


def _alive(jobs: Mapping[str, PacedJob]) -> list[PacedJob]:
    return [paced for paced in jobs.values() if not paced.job.has_ended()]


def _finish_turns(running: list[PacedJob]) -> None:
    while running:
        time.sleep(_POLL_SECONDS)
        running = [paced for paced in running if not paced.poll()]


def _await_start(starting: PacedJob, paused: list[PacedJob]) -> None:
    longest_start = max((paced.turns[0].seconds for paced in paused), default=math.inf)
    while not starting.poll():
        if starting.running_seconds > max(_START_FACTOR * longest_start, _LEAST_START_SECONDS):
            raise NotInLockstep("a job did not reach its first step while another was alive")
        time.sleep(_POLL_SECONDS)


def _require_memory(paused: list[PacedJob]) -> None:
    """For one more job like the largest. A GPU's memory is not checked: there the new job fails."""
    sizes = [paced.job.tree.resident_bytes() for paced in paused]
    needed = _MEMORY_GROWTH * (sum(sizes) + max(sizes, default=0))
    room = min(psutil.virtual_memory().available + sum(sizes), group_limit(free_swap=0))
    if needed > room:
        raise NotInLockstep(
            f"the jobs would need about {needed / 2**20:,.0f} MiB together, and {room / 2**20:,.0f} MiB are free"
        )


def _require_own_files(jobs: list[PacedJob]) -> None:
    for first, second in combinations(jobs, 2):
        if first.watch.files.keys() & second.watch.files.keys():
            raise NotInLockstep("the jobs print to the same file")
