"""Runs a test's work on the device. The test's own process keeps its CPU, so a server starts the ranks."""

import functools
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from paddle_trainers.cli.main import main
from tests.runs import ROOT, flags
from tests.simulated_device.build import build_plugin
from tests.simulated_device.ranks import end_with_parent, load_paddle, run_ranks, send_output_to


class SimulatedGpu:
    """Each call gets fresh processes. Raises BuildError where there can be no device."""

    def __init__(self) -> None:
        build_plugin()
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT)
        self.output = ""  # all that the ranks of the last call printed

    def close(self) -> None:
        with self._server:
            self._server.kill()

    def call(self, ranks: int, function: Callable, *args: object, **kwargs: object) -> list:
        """Each rank's result of `function`, which must be defined at the top level of a module."""
        with tempfile.TemporaryDirectory(prefix="simulated-job-") as name:
            job = _Job(ranks, Path(name))
            job.work_file.write_bytes(pickle.dumps(functools.partial(function, *args, **kwargs)))
            pickle.dump(job, self._server.stdin)
            self._server.stdin.flush()
            statuses = pickle.load(self._server.stdout)
            logs = [job.log_file(rank).read_text(errors="replace") for rank in range(ranks)]
            self.output = "".join(logs)
            assert not any(statuses), "\n".join([f"The ranks ended with {statuses}.", *(log[-4000:] for log in logs)])
            return [pickle.loads(job.result_file(rank).read_bytes()) for rank in range(ranks)]

    def command(self, ranks: int, *words: object, status: int = 0) -> str:
        """Runs a command of paddle-trainers, and returns what it printed."""
        assert self.call(ranks, main, list(map(str, words))) == [status] * ranks, self.output[-4000:]
        return self.output

    def finetune(self, ranks: int, settings: dict, status: int = 0, **changes: object) -> Path:
        """As `tests.runs.finetune`."""
        settings = {**settings, **changes}
        self.command(ranks, "finetune", *flags(settings), status=status)
        return Path(settings["output_dir"])


class _Job(NamedTuple):
    ranks: int
    folder: Path

    @property
    def work_file(self) -> Path:
        return self.folder / "work"

    def log_file(self, rank: int) -> Path:
        return self.folder / f"log-{rank}"

    def result_file(self, rank: int) -> Path:
        return self.folder / f"result-{rank}"

    def run(self, rank: int) -> int:
        send_output_to(self.log_file(rank))
        work = pickle.loads(self.work_file.read_bytes())
        self.result_file(rank).write_bytes(pickle.dumps(work()))
        return 0


def serve() -> None:
    """Reads jobs from stdin, and answers each with its ranks' exit statuses."""
    end_with_parent()
    load_paddle()
    while sys.stdin.buffer.peek():
        job = pickle.load(sys.stdin.buffer)
        pickle.dump(run_ranks(job.ranks, job.run), sys.stdout.buffer)
        sys.stdout.flush()
