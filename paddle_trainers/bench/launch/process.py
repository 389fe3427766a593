"""Runs one job in a fresh process and reads what it measured."""

import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from paddle_trainers.bench.records.record import RECORD_NAME, RECORD_VARIABLE
from paddle_trainers.bench.records.runs import FAILURE_MARK, JobFailed, Run, read_log, read_record
from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError
from paddle_trainers.storage import writing

LOG_NAME = "job.log"
_TAIL_LINES = 12
_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Job:
    command: str | list[str]  # a string goes to the shell
    cwd: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)


def new_results_folder(chosen: Path | None, kind: str) -> Path:
    """An empty folder. Results of an earlier command are never overwritten, or mixed into a new verdict."""
    folder = chosen or Path("bench-results") / f"{kind}-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UserError(f"The output folder {folder} is not empty. Choose a new one, or delete it first.")
    return folder


def run_job(job: Job, folder: Path, timeout: float | None) -> Run:
    """Run the job with its output in `folder`/job.log. Its own benchmark.json is preferred to that log."""
    log, record = folder / LOG_NAME, folder / RECORD_NAME
    environment = {**os.environ, **job.environment, RECORD_VARIABLE: str(record.absolute())}
    with writing(log):
        folder.mkdir(parents=True, exist_ok=True)
        output = log.open("ab")
    failure = "was interrupted"
    with output:
        try:
            failure = _wait_for(job, environment, output.fileno(), timeout)
        finally:
            if failure:
                output.write(f"\n{FAILURE_MARK} {failure}\n".encode())
                if record.exists():
                    record.rename(record.with_suffix(".failed"))
    lines = [printable(line[:500]) for line in log.read_text("utf-8", "replace").splitlines() if line.strip()]
    if failure:
        tail = "".join(f"\n  {line}" for line in lines[-_TAIL_LINES - 1 : -1])
        raise JobFailed(f"The job {failure}. Its output is in {log}{', and ends:' if tail else '.'}{tail}")
    for line in lines:
        if line.startswith("notice: "):
            notice(line.removeprefix("notice: "))
    if record.exists():
        return read_record(record)
    runs = read_log(log)
    if len(runs) > 1:
        raise UserError(f"{log} holds {len(runs)} runs: its step number starts again. Give a command that trains once.")
    return runs[0]


def _wait_for(job: Job, environment: Mapping[str, str], output: int, timeout: float | None) -> str:
    """How the job failed, or an empty string. None of its processes stays behind to slow the next run."""
    process = subprocess.Popen(
        job.command,
        shell=isinstance(job.command, str),
        cwd=job.cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"was stopped after --timeout {timeout:g} seconds"
    finally:
        for request in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, request)
                process.wait(_GRACE_SECONDS)
    if status < 0:
        return f"was killed by signal {-status}"
    return f"failed with exit status {status}" if status else ""
