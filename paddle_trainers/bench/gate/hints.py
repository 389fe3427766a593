"""The commands that a verdict suggests next. Without its job's flags, one would measure the built-in job."""

import shlex
from collections.abc import Sequence

from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.git import short
from paddle_trainers.bench.records.measures import PEAK_MEMORY
from paddle_trainers.console import printable
from paddle_trainers.redaction import redact


def candidate_flags(command: str | None) -> list[str]:
    """A command that is not known, or that one line cannot show, is left for the user to fill in."""
    if not command or printable(command) != command:
        return ["--candidate", "COMMAND"]
    return ["--candidate", redact(command)]


def bisect_command(good: str, bad: str, job_flags: Sequence[str], measure: str, tolerance: float) -> str:
    words = ["bench", "bisect", short(good), short(bad), *job_flags]
    if measure == PEAK_MEMORY:
        words += ["--measure", "memory"]
    if tolerance != Rules.tolerance:
        words += ["--tolerance", f"{100 * tolerance:g}%"]
    return shlex.join(words)


def ab_command(base: str, job_flags: Sequence[str]) -> str:
    return shlex.join(["bench", "ab", "--base-ref", short(base), *job_flags])
