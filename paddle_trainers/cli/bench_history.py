"""`paddle-trainers bench record` and `bench history`: keep results, and find the drift in them."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.git import commit_of, short
from paddle_trainers.bench.history.ancestry import with_ancestry
from paddle_trainers.bench.history.entries import Entry, Result
from paddle_trainers.bench.history.file import append_entries, read_history
from paddle_trainers.bench.history.page import render_history
from paddle_trainers.bench.history.recording import Overrides, read_results
from paddle_trainers.bench.history.sentences import terminal_summary
from paddle_trainers.bench.history.series import accept_drifts, judge_history
from paddle_trainers.bench.records.measures import PEAK_MEMORY, STEP_TIME
from paddle_trainers.console import notice, printable, say
from paddle_trainers.errors import UserError
from paddle_trainers.storage import write_text

STATUSES = "exit status: 0 no drift found, 1 drift, 2 bad input"
_PAGE_NAME = "history.html"
_DEFAULT_OUTPUT = Path("bench-results")


def add_record_options(parser: argparse.ArgumentParser) -> None:
    purpose = "the output of ab, compare or run, or a run's folder"
    parser.add_argument("results", type=Path, nargs="+", metavar="RESULTS", help=purpose)
    parser.add_argument("--history", type=Path, required=True, metavar="FILE", help="made if it is not there")
    parser.add_argument("--job", metavar="NAME", help="the name of the series (default: the job's)")
    parser.add_argument("--commit", metavar="REF", help="the commit that was measured, if the results do not say")
    parser.add_argument("--base-commit", metavar="REF", help="the same for a comparison's base")


def add_history_options(parser: argparse.ArgumentParser, fraction: Callable[[str], float]) -> None:
    parser.add_argument("history", type=Path, metavar="FILE", help="written by bench record")
    purpose = f"folder for {_PAGE_NAME} (default: {_DEFAULT_OUTPUT})"
    parser.add_argument("--output", type=Path, default=_DEFAULT_OUTPUT, metavar="DIR", help=purpose)
    parser.add_argument("--job", metavar="NAME", help="only the job of this name, or whose name holds this")
    for flag, default, subject in (
        ("--tolerance", Rules.tolerance, "slowdown"),
        ("--memory-tolerance", Rules.memory_tolerance, "growth of peak memory"),
    ):
        purpose = f"{subject} allowed in all, as {default} or {default:.0%}% (the default); inf never fails"
        parser.add_argument(flag, type=fraction, default=default, metavar="X", help=purpose)
    parser.add_argument("--accept", action="store_true", help="note in FILE that the drift so far is accepted")


def record(options: argparse.Namespace) -> int:
    commit = _full_commit(options.commit, "--commit")
    base_commit = _full_commit(options.base_commit, "--base-commit")
    overrides = Overrides(options.job, commit, base_commit)
    found = [result for path in options.results for result in read_results(path, overrides)]

    known = _results_in(read_history(options.history)) if options.history.exists() else []
    results: list[Result] = []
    for result in sorted(found, key=lambda result: result.time):
        results.append(with_ancestry(result, known + results))
    added = {entry.id for entry in append_entries(options.history, results)}

    for result in results:
        say(printable(f"{'recorded' if result.id in added else 'already recorded'}: {_describe(result)}"))
        added.discard(result.id)
        if result.base and not result.links_commits:
            notice(
                "A comparison that is not of two known, unedited commits is judged alone: later ratios do not build "
                "on it. Use bench ab --base-ref in a clean checkout, or give --base-commit and --commit."
            )
    return 0


def history(options: argparse.Namespace) -> int:
    tolerances = {STEP_TIME: options.tolerance, PEAK_MEMORY: options.memory_tolerance}
    judged = judge_history(_read_job(options.history, options.job), tolerances)
    if options.accept:
        accepted = append_entries(options.history, accept_drifts(judged))
        judged = judge_history(_read_job(options.history, options.job), tolerances)
        name = printable(str(options.history))
        say(f"The drift is accepted in {name}. Keep that file.\n" if accepted else "There is no drift to accept.\n")

    say(terminal_summary(judged))
    drifted = any(series.drifted for series in judged)
    if drifted:
        say("If it is to stay, run this command again with --accept.")
    page = options.output / _PAGE_NAME
    write_text(page, render_history(options.history.name, judged))
    say(f"report: {printable(str(page))}")
    return 1 if drifted else 0


def _full_commit(ref: str | None, flag: str) -> str | None:
    if ref is None or re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", ref):
        return ref
    commit = commit_of(Path(), ref)
    if commit is None:
        raise UserError(f"{flag} {ref!r} is not a commit here. Run this in your checkout, or give the whole hash.")
    return commit


def _describe(result: Result) -> str:
    commit = short(result.candidate.commit) if result.candidate.commit else "an unknown commit"
    if result.base and result.base.commit:
        return f"{result.job}, at {commit} against {short(result.base.commit)}"
    return f"{result.job}, at {commit}"


def _results_in(entries: Sequence[Entry]) -> list[Result]:
    return [entry for entry in entries if isinstance(entry, Result)]


def _read_job(path: Path, name: str | None) -> list[Entry]:
    """The history without the results of other jobs."""
    entries = read_history(path)
    jobs = sorted({result.job for result in _results_in(entries)})
    if not jobs:
        raise UserError(f"{path} holds no result. Add one with `bench record RESULTS --history {path}`.")
    if name is None:
        return entries
    matches = [name] if name in jobs else [job for job in jobs if name in job]
    if len(matches) != 1:
        listed = "".join(f"\n  {printable(job)}" for job in matches or jobs)
        raise UserError(f"--job {name!r} fits {len(matches)} jobs of {path}. Name one of these:{listed}")
    return [entry for entry in entries if not isinstance(entry, Result) or entry.job == matches[0]]
