"""Finds the first commit that is a regression against a good one. Every commit runs in a temporary worktree."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, Comparison, Finding, Verdict
from paddle_trainers.bench.git import commits_between, find_commit, run_git, short
from paddle_trainers.bench.launch.ab import Budget, compare_jobs
from paddle_trainers.bench.launch.base_tree import check_out
from paddle_trainers.bench.records.measures import PEAK_MEMORY, STEP_TIME
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.errors import UserError

Measured = tuple[Comparison, dict[str, list[MeasuredRun]]]


@dataclass(frozen=True)
class Suspects:
    """Places in a line of commits. The first slow one comes after `last_good`, and no later than `first_bad`."""

    last_good: int
    first_bad: int

    @property
    def places(self) -> range:
        return range(self.last_good + 1, self.first_bad + 1)


def line_of_commits(checkout: Path, good_ref: str, bad_ref: str) -> list[str]:
    """From GOOD to BAD, with both. A merged branch counts as its merge: its own commits may predate GOOD."""
    good = find_commit(checkout, good_ref, "GOOD")
    bad = find_commit(checkout, bad_ref, "BAD")
    if good == bad:
        raise UserError(f"GOOD and BAD are both {short(good)}. Name an earlier commit that was fast, then a slow one.")
    line = commits_between(checkout, good, bad)
    if line:
        return line

    shared = run_git(checkout, "merge-base", good, bad)
    if shared == bad:
        fix = "Name the earlier commit first."
    elif shared:
        fix = f"Try the last commit that they share, {short(shared)}."
    else:
        fix = "If the clone is shallow, run git fetch --unshallow."
    raise UserError(f"GOOD {good_ref!r} is not an ancestor of BAD {bad_ref!r}. {fix}")


def search(num_commits: int, judge: Callable[[int], Verdict]) -> Suspects:
    """The first commit is good and the last is bad. One that `judge` finds unclear is stepped around."""
    suspects = Suspects(0, num_commits - 1)
    skipped: set[int] = set()
    while True:
        # Commits that cannot be judged come in stretches, so the next try is far from those known.
        stretches = [list(run) for known, run in groupby(suspects.places[:-1], skipped.__contains__) if not known]
        if not stretches:
            return suspects
        longest = max(stretches, key=len)
        place = longest[len(longest) // 2]
        verdict = judge(place)
        if verdict == PASS:
            suspects = replace(suspects, last_good=place)
        elif verdict == REGRESSION:
            suspects = replace(suspects, first_bad=place)
        else:
            skipped.add(place)


def rules_for(measure: str, tolerance: float, allowed: tuple[str, ...]) -> Rules:
    """Only one measure counts, so that no other ends the sampling before it is clear, or prolongs it."""
    return Rules(
        tolerance=tolerance if measure == STEP_TIME else math.inf,
        memory_tolerance=tolerance if measure == PEAK_MEMORY else math.inf,
        loss_tolerance=math.inf,
        allowed=allowed,
    )


def finding_of(comparison: Comparison, measure: str) -> Finding:
    for finding in comparison.findings:
        if finding.name == measure:
            return finding
    raise UserError(f"The job does not report its {measure}. Use our trainers, or print max_mem_allocated each step.")


@contextmanager
def comparisons_with(
    checkout: Path, good: str, command: str, rules: Rules, budget: Budget
) -> Iterator[Callable[[str, Path], Measured]]:
    """Yields `compare(commit, output)`.

    GOOD runs afresh in each comparison, so the machine may change speed during a search, and steps that are each
    within the tolerance still add up.
    """
    with check_out(checkout, good) as good_tree:

        def compare(commit: str, output: Path) -> Measured:
            with check_out(checkout, commit) as tree:
                jobs = {"base": good_tree.base_job(command), "candidate": tree.base_job(command)}
                comparison, runs = compare_jobs(jobs, output, rules, budget)
            job = comparison.job.replace(str(tree.tree), str(checkout))
            return replace(comparison, job=job, commits={"base": good, "candidate": commit}), runs

        yield compare


def growth_between(findings: Mapping[int, Finding], earlier: int, later: int) -> float:
    """As a fraction, from two comparisons with GOOD, whose own place is 0."""
    before = findings[earlier].ratio if earlier else 1
    return (findings[later].ratio or 1) / (before or 1) - 1
