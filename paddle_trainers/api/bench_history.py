"""Keep benchmark results in a history file, and find the drift in them. Imports no Paddle."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from paddle_trainers.api.bench_options import fraction, path_list, read_option, refuse_empty
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.git import commit_of
from paddle_trainers.bench.history.ancestry import with_ancestry
from paddle_trainers.bench.history.entries import Entry, Result
from paddle_trainers.bench.history.file import append_entries, read_history
from paddle_trainers.bench.history.page import render_history
from paddle_trainers.bench.history.recording import Overrides, read_results
from paddle_trainers.bench.history.sentences import terminal_summary
from paddle_trainers.bench.history.series import JobSeries, accept_drifts, judge_history
from paddle_trainers.bench.records.measures import PEAK_MEMORY, STEP_TIME
from paddle_trainers.console import notice, own_notices, printable
from paddle_trainers.errors import UserError
from paddle_trainers.storage import write_text

PAGE_NAME = "history.html"
DEFAULT_OUTPUT = "bench-results"


@dataclass(frozen=True)
class RecordedResult:
    """One result that `bench_record` found. `entry` is its line of the history, with its `job`, `candidate`, `base`
    and `ratios`. `is_new` is false if the history had it already.
    """

    entry: Result
    is_new: bool


@dataclass(frozen=True)
class HistoryResult:
    """What `bench_history` returns. Printing it gives the command's summary.

    Attributes:
        series: Each job's `results`, and the `trends` of its measures. Those that drifted come first.
        accepted: How many drifts this call accepted.
        report: The HTML page.
    """

    series: list[JobSeries]
    accepted: int
    report: Path

    @property
    def drifted(self) -> bool:
        """Whether any measure of any job has clearly grown by more than its tolerance."""
        return any(series.drifted for series in self.series)

    @property
    def ratios(self) -> dict[str, dict[str, float]]:
        """By job and measure, the latest result over the first, or over the last that was accepted.

        A job with several series goes by its newest comparisons or, if it has none, its newest runs.
        """
        ratios: dict[str, dict[str, float]] = {}
        for series in sorted(self.series, key=lambda series: (series.compared, series.results[-1].time)):
            totals = {trend.measure: math.exp(trend.total.change.size) for trend in series.trends if trend.total}
            ratios[series.job] = totals
        return ratios

    def __str__(self) -> str:
        return terminal_summary(self.series)


@own_notices()
def bench_record(
    results: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    history: str | os.PathLike[str],
    *,
    job: str | None = None,
    commit: str | None = None,
    base_commit: str | None = None,
) -> list[RecordedResult]:
    """Add results to a history file, and return them, oldest first. None is added twice.

    Args:
        results: The output folder of `bench_ab`, `bench_compare` or `bench_run`, or a run's folder; or a list of them.
        history: The file, which is made if it is not there.
        job: The name of the series. By default the job's own.
        commit: The commit that was measured, if the results do not say.
        base_commit: The same for a comparison's base.
    """
    refuse_empty({"--job": job})
    overrides = Overrides(job, _full_commit(commit, "--commit"), _full_commit(base_commit, "--base-commit"))
    found = [result for path in path_list("results", results) for result in read_results(path, overrides)]

    file = Path(history)
    known = _results_in(read_history(file)) if file.exists() else []
    entries: list[Result] = []
    for result in sorted(found, key=lambda result: result.time):
        entries.append(with_ancestry(result, known + entries))
    added = {entry.id for entry in append_entries(file, entries)}

    recorded = []
    for result in entries:
        recorded.append(RecordedResult(result, is_new=result.id in added))
        added.discard(result.id)
        if result.base and not result.links_commits:
            notice(
                "A comparison that is not of two known, unedited commits is judged alone: later ratios do not build "
                "on it. Use bench ab --base-ref in a clean checkout, or give --base-commit and --commit."
            )
    return recorded


@own_notices()
def bench_history(
    history: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] = DEFAULT_OUTPUT,
    job: str | None = None,
    tolerance: float | str = Rules.tolerance,
    memory_tolerance: float | str = Rules.memory_tolerance,
    accept: bool = False,
) -> HistoryResult:
    """Find drift in a history: changes that each passed the gate, and add up to more than it allows.

    Args:
        history: A file that `bench_record` wrote.
        output: The folder for history.html.
        job: Only the job of this name, or whose name holds this.
        tolerance: The slowdown allowed in all: a fraction below 1, or a percentage such as "5%".
        memory_tolerance: The same for the growth of peak memory.
        accept: Note in the file that the drift so far is accepted, so that it counts from here.
    """
    refuse_empty({"--job": job})
    tolerances = {
        STEP_TIME: read_option("tolerance", tolerance, fraction),
        PEAK_MEMORY: read_option("memory_tolerance", memory_tolerance, fraction),
    }
    file = Path(history)
    judged = judge_history(_read_job(file, job), tolerances)
    accepted = 0
    if accept:
        accepted = len(append_entries(file, accept_drifts(judged)))
        judged = judge_history(_read_job(file, job), tolerances)
    page = Path(output, PAGE_NAME)
    write_text(page, render_history(file.name, judged))
    return HistoryResult(judged, accepted, page)


def _full_commit(ref: str | None, flag: str) -> str | None:
    if ref is None or re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", ref):
        return ref
    commit = commit_of(Path(), ref)
    if commit is None:
        raise UserError(f"{flag} {ref!r} is not a commit here. Run this in your checkout, or give the whole hash.")
    return commit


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
