"""`paddle-trainers bench record` and `bench history`: their flags, and what they print."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from paddle_trainers.api.bench_history import DEFAULT_OUTPUT, PAGE_NAME, HistoryResult, RecordedResult
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.git import short
from paddle_trainers.bench.history.entries import Result
from paddle_trainers.console import printable, say

STATUSES = "exit status: 0 no drift found, 1 drift, 2 bad input"


def add_record_options(parser: argparse.ArgumentParser) -> None:
    purpose = "the output of ab, compare or run, or a run's folder"
    parser.add_argument("results", type=Path, nargs="+", metavar="RESULTS", help=purpose)
    parser.add_argument("--history", type=Path, required=True, metavar="FILE", help="made if it is not there")
    parser.add_argument("--job", metavar="NAME", help="the name of the series (default: the job's)")
    parser.add_argument("--commit", metavar="REF", help="the commit that was measured, if the results do not say")
    parser.add_argument("--base-commit", metavar="REF", help="the same for a comparison's base")


def add_history_options(parser: argparse.ArgumentParser, fraction: Callable[[str], str]) -> None:
    parser.add_argument("history", type=Path, metavar="FILE", help="written by bench record")
    purpose = f"folder for {PAGE_NAME} (default: {DEFAULT_OUTPUT})"
    parser.add_argument("--output", type=Path, metavar="DIR", help=purpose)
    parser.add_argument("--job", metavar="NAME", help="only the job of this name, or whose name holds this")
    for flag, default, subject in (
        ("--tolerance", Rules.tolerance, "slowdown"),
        ("--memory-tolerance", Rules.memory_tolerance, "growth of peak memory"),
    ):
        purpose = f"{subject} allowed in all, as {default} or {default:.0%}% (the default); inf never fails"
        parser.add_argument(flag, type=fraction, metavar="X", help=purpose)
    parser.add_argument("--accept", action="store_true", help="note in FILE that the drift so far is accepted")


def print_recorded(results: Sequence[RecordedResult]) -> None:
    for result in results:
        say(printable(f"{'recorded' if result.is_new else 'already recorded'}: {_describe(result.entry)}"))


def print_history(result: HistoryResult, file: Path, accept: bool) -> int:
    """Returns the exit status."""
    if result.accepted:
        say(f"The drift is accepted in {printable(str(file))}. Keep that file.\n")
    elif accept:
        say("There is no drift to accept.\n")
    say(str(result))
    if result.drifted:
        say("If it is to stay, run this command again with --accept.")
    say(f"report: {printable(str(result.report))}")
    return 1 if result.drifted else 0


def _describe(result: Result) -> str:
    commit = short(result.candidate.commit) if result.candidate.commit else "an unknown commit"
    if result.base and result.base.commit:
        return f"{result.job}, at {commit} against {short(result.base.commit)}"
    return f"{result.job}, at {commit}"
