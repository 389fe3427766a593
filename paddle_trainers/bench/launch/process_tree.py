"""All the processes of one job: to pause, resume, measure and end them together."""

import os
import signal
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil

# Every process inherits it, so it also finds those that have left their parent, their group and their session.
MARK_VARIABLE = "PADDLE_TRAINERS_JOB"
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.02


class ProcessTree:
    """The processes whose mark starts with `mark`, and their descendants. The `roots` count without it too."""

    def __init__(self, mark: str, roots: Collection[int]) -> None:
        self.members: dict[int, psutil.Process] = {}
        self._mark = mark
        self._roots = roots
        self._examined = {os.getpid()}

    def refresh(self) -> list[psutil.Process]:
        """Returns the members that are new."""
        pids = psutil.pids()
        self._examined.intersection_update(pids)
        self.members = {pid: process for pid, process in self.members.items() if pid in self._examined}
        new = []
        for pid in sorted(set(pids) - self._examined):
            self._examined.add(pid)
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if self._belongs(process):
                    self.members[pid] = process
                    new.append(process)
        return new

    def _belongs(self, process: psutil.Process) -> bool:
        if process.pid in self._roots or process.ppid() in self.members:
            return True
        return process.environ().get(MARK_VARIABLE, "").startswith(self._mark)

    def pause(self) -> float:
        """Returns the moment, by `time.monotonic`."""
        _send(signal.SIGSTOP, self.members.values())
        moment = time.monotonic()
        late = self.refresh()
        while late:
            _send(signal.SIGSTOP, late)
            late = self.refresh()
        return moment

    def resume(self) -> None:
        _send(signal.SIGCONT, self.members.values())

    def is_computing(self) -> bool:
        """Whether the main thread of any member has a processor, or is queued for one."""
        return any(_status(member) == psutil.STATUS_RUNNING for member in self.members.values())

    def resident_bytes(self) -> int:
        total = 0
        for member in self.members.values():
            with suppress(psutil.Error):
                total += member.memory_info().rss
        return total

    def end(self) -> None:
        """Asks first, so that a job can tidy up."""
        for request in (signal.SIGTERM, signal.SIGKILL):
            self.pause()  # or a member could start another meanwhile
            _send(request, self.members.values())
            self.resume()
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._has_live_member() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def _has_live_member(self) -> bool:
        return any(_status(member) not in (None, psutil.STATUS_ZOMBIE) for member in self.members.values())


def _send(request: signal.Signals, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(request)


def _status(process: psutil.Process) -> str | None:
    try:
        return process.status()
    except psutil.Error:
        return None
