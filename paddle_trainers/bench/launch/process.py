"""Runs one job in a fresh process and reads what it measured."""

import os
import subprocess
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from paddle_trainers.bench.launch.process_tree import MARK_VARIABLE, ProcessTree
from paddle_trainers.bench.launch.watchdog import Watchdog, start_watchdog
from paddle_trainers.bench.records.logs import FAILURE_MARK, JobFailed, read_log
from paddle_trainers.bench.records.reader import read_record
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.bench.records.schema import RECORD_NAME, RECORD_VARIABLE, SCRATCH_VARIABLE
from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError
from paddle_trainers.redaction import redact
from paddle_trainers.storage import remove, writing

LOG_NAME = "job.log"
RANK_LOGS = "ranks"  # the launcher's log folder
_SCRATCH_NAME = ".scratch"
_INTERRUPTED = "was interrupted"
_TAIL_LINES = 12
_MAX_LINE_LENGTH = 500


@dataclass(frozen=True)
class JobCommand:
    command: str | list[str]  # a string goes to the shell
    cwd: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)  # added to this process's

    def with_scratch(self, folder: Path) -> "JobCommand":
        """Our trainers then upload nothing, and write under the job's `folder` in place of their `output_dir`."""
        scratch = folder.absolute() / _SCRATCH_NAME
        return replace(self, environment={**self.environment, SCRATCH_VARIABLE: str(scratch)})


class Job:
    """A started command, with its output in `folder`/job.log."""

    def __init__(self, command: JobCommand, folder: Path, watchdog: Watchdog) -> None:
        self.folder = folder
        self.log = folder / LOG_NAME
        self.failure: str | None = _INTERRUPTED  # until it is known how the job ended
        self.timed_out = False
        self._record = folder / RECORD_NAME
        self._is_closed = False

        own_mark = f"{watchdog.mark}-{uuid.uuid4().hex}"
        told = {RECORD_VARIABLE: str(self._record.absolute()), MARK_VARIABLE: own_mark}
        with writing(self.log):
            folder.mkdir(parents=True, exist_ok=True)
            output = self.log.open("ab")
        with output:
            self._process = subprocess.Popen(
                command.command,
                shell=isinstance(command.command, str),
                cwd=command.cwd,
                env={**os.environ, **command.environment, **told},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        watchdog.watch(self._process.pid)
        self.tree = ProcessTree(own_mark, [self._process.pid])

    @property
    def has_failed(self) -> bool:
        """By itself, and not because we ended it for another's sake."""
        return self.failure not in (None, _INTERRUPTED)

    def wait(self, timeout: float | None) -> None:
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired as expired:
            self.give_up(expired.timeout)
        else:
            self.has_ended()

    def has_ended(self) -> bool:
        """If so, the job is closed."""
        if self._is_closed:
            return True
        status = self._process.poll()
        if status is None:
            return False
        self.failure = _failure_of(status)
        self.close()
        return True

    def give_up(self, timeout: float) -> None:
        self.failure = f"was stopped after --timeout {timeout:g} seconds"
        self.timed_out = True
        self.close()

    def close(self) -> None:
        """No process stays behind to slow the next run. A failed job's files are marked, so that it is never judged."""
        if self._is_closed:
            return
        self.tree.end()
        self._process.poll()
        self._is_closed = True
        if self.failure:
            with writing(self.log), self.log.open("a") as output:
                output.write(f"\n{FAILURE_MARK} {self.failure}\n")
            if self._record.exists():
                self._record.rename(self._record.with_suffix(".failed"))
        remove(self.folder / _SCRATCH_NAME)
        _remove_secrets(self.folder)

    def read(self) -> MeasuredRun:
        """Of a closed job. Its own benchmark.json is preferred to its log. Raises JobFailed."""
        if self.failure:
            raise self.error()
        for line in self._lines():
            if line.startswith("notice: "):
                notice(line.removeprefix("notice: "))

        if self._record.exists():
            return read_record(self._record)
        runs = read_log(self.log)
        if len(runs) > 1:
            raise UserError(
                f"{self.log} holds {len(runs)} runs: its step number starts again. Give a command that trains once."
            )
        return runs[0]

    def error(self) -> JobFailed:
        own_lines = self._lines()[:-1]  # the last is FAILURE_MARK's
        message = f"The job {self.failure}. Its output is in {self.log}"
        if not own_lines:
            return JobFailed(f"{message}.")
        return JobFailed("\n  ".join([f"{message}, and ends:", *own_lines[-_TAIL_LINES:]]))

    def _lines(self) -> list[str]:
        lines = self.log.read_text("utf-8", "replace").splitlines()
        return [printable(line[:_MAX_LINE_LENGTH]) for line in lines if line.strip()]


def run_alone(command: JobCommand, folder: Path, timeout: float | None, watchdog: Watchdog) -> Job:
    """Returns the job, closed."""
    job = Job(command, folder, watchdog)
    try:
        job.wait(timeout)
    finally:
        job.close()
    return job


def run_job(command: JobCommand, folder: Path, timeout: float | None) -> MeasuredRun:
    with start_watchdog() as watchdog:
        return run_alone(command, folder, timeout, watchdog).read()


def _failure_of(status: int) -> str | None:
    if status < 0:
        return f"was killed by signal {-status}"
    if status > 0:
        return f"failed with exit status {status}"
    return None


def _remove_secrets(folder: Path) -> None:
    """A CI job publishes the folder. Of the launcher's files only the ranks' output stays."""
    logs = [*folder.glob(LOG_NAME), *folder.glob(f"{RANK_LOGS}/workerlog.*")]
    for path in list(folder.glob(f"{RANK_LOGS}/*")):
        if path not in logs:
            remove(path)
    for log in logs:
        with writing(log):
            text = log.read_bytes().decode("utf-8", "surrogateescape")
            log.write_bytes(redact(text).encode("utf-8", "surrogateescape"))
