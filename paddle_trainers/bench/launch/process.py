"""Runs one job in a fresh process and reads what it measured."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import psutil

from paddle_trainers.bench.records.logs import FAILURE_MARK, JobFailed, read_log
from paddle_trainers.bench.records.reader import read_record
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.bench.records.schema import RECORD_NAME, RECORD_VARIABLE
from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError
from paddle_trainers.redaction import redact
from paddle_trainers.storage import remove, writing

LOG_NAME = "job.log"
RANK_LOGS = "ranks"  # the launcher's log folder
_TAIL_LINES = 12
_MAX_LINE_LENGTH = 500
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class JobCommand:
    command: str | list[str]  # a string goes to the shell
    cwd: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)  # added to this process's


def run_job(job: JobCommand, folder: Path, timeout: float | None) -> MeasuredRun:
    """Run the job with its output in `folder`/job.log. Its own benchmark.json is preferred to that log."""
    log = folder / LOG_NAME
    record = folder / RECORD_NAME
    try:
        failure = _run_with_log(job, log, record, timeout)
    finally:
        _remove_secrets(folder)

    lines = [line for line in log.read_text("utf-8", "replace").splitlines() if line.strip()]
    lines = [printable(line[:_MAX_LINE_LENGTH]) for line in lines]
    if failure:
        raise JobFailed(_failure_message(failure, log, lines))
    for line in lines:
        if line.startswith("notice: "):
            notice(line.removeprefix("notice: "))

    if record.exists():
        return read_record(record)
    runs = read_log(log)
    if len(runs) > 1:
        raise UserError(f"{log} holds {len(runs)} runs: its step number starts again. Give a command that trains once.")
    return runs[0]


def _run_with_log(job: JobCommand, log: Path, record: Path, timeout: float | None) -> str | None:
    """How the job failed, if it did. The files of a failed job are marked, so that it is never judged later."""
    with writing(log):
        log.parent.mkdir(parents=True, exist_ok=True)
        output = log.open("ab")
    failure: str | None = "was interrupted"  # stays if Ctrl-C ends the wait
    with output:
        try:
            failure = _wait_for(_start(job, output, record), timeout)
        finally:
            if failure:
                output.write(f"\n{FAILURE_MARK} {failure}\n".encode())
                if record.exists():
                    record.rename(record.with_suffix(".failed"))
    return failure


def _start(job: JobCommand, output: BinaryIO, record: Path) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        job.command,
        shell=isinstance(job.command, str),
        cwd=job.cwd,
        env={**os.environ, **job.environment, RECORD_VARIABLE: str(record.absolute())},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def _wait_for(process: subprocess.Popen[bytes], timeout: float | None) -> str | None:
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"was stopped after --timeout {timeout:g} seconds"
    finally:
        _stop(process)
    if status < 0:
        return f"was killed by signal {-status}"
    if status > 0:
        return f"failed with exit status {status}"
    return None


def _stop(process: subprocess.Popen[bytes]) -> None:
    """None of a job's processes stays behind to slow the next run. The launcher's ranks have groups of their own."""
    members = [] if process.poll() is not None else _with_descendants(process.pid)
    for request in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, request)
        for member in members:
            with suppress(psutil.Error):
                member.send_signal(request)
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(_is_running, members)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    process.poll()


def _with_descendants(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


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


def _failure_message(failure: str, log: Path, lines: list[str]) -> str:
    own_lines = lines[:-1]  # the last is FAILURE_MARK's
    message = f"The job {failure}. Its output is in {log}"
    if not own_lines:
        return f"{message}."
    return "\n  ".join([f"{message}, and ends:", *own_lines[-_TAIL_LINES:]])
