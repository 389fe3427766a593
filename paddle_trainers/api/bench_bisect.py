"""Find the first slow commit. Imports no Paddle."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from paddle_trainers.api.bench_options import (
    allowed_keys,
    fraction,
    optional_path,
    read_budget,
    read_option,
    refuse_empty,
)
from paddle_trainers.bench.gate import hints
from paddle_trainers.bench.gate.ab import MAX_RUNS, SIDES
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.gate.verdict import PASS, REGRESSION, UNCLEAR, Finding, Verdict
from paddle_trainers.bench.git import describe_commit, find_checkout, parents_of, run_git, short
from paddle_trainers.bench.launch import bisect
from paddle_trainers.bench.launch.builtin import command_or_builtin
from paddle_trainers.bench.records.measures import PEAK_MEMORY, STEP_TIME
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.results import new_results_folder, write_results
from paddle_trainers.config.checks import one_of
from paddle_trainers.console import own_notices, printable, say
from paddle_trainers.errors import UserError
from paddle_trainers.storage import write_json

MEASURES = {"time": STEP_TIME, "memory": PEAK_MEMORY}
DEFAULT_MEASURE = "time"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class BisectResult:
    """What `bench_bisect` returns. Printing it gives the command's table and conclusion.

    Attributes:
        verdict: Of the bad commit against the good one. Unless it is "regression", nothing was searched.
        suspects: The commits that may be the first bad one, oldest first. Several, if some could not be judged.
        ratios: Each commit that was tried over the good one, oldest first. None for one whose job failed.
        output: The folder with bisect.json and each comparison.
        summary: The text that is printed.
    """

    verdict: Verdict
    suspects: list[str]
    ratios: dict[str, float | None]
    output: Path
    summary: str = field(repr=False)

    @property
    def first_bad(self) -> str | None:
        """The commit, if the search came down to one."""
        return self.suspects[0] if len(self.suspects) == 1 else None

    def __str__(self) -> str:
        return self.summary


@own_notices()
def bench_bisect(
    good: str,
    bad: str,
    *,
    candidate: str | None = None,
    measure: str = DEFAULT_MEASURE,
    tolerance: float | str = Rules.tolerance,
    allow: Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    max_runs: int = MAX_RUNS,
    max_seconds: float | None = None,
    timeout: float | None = None,
    skip_steps: int | None = None,
    in_turns: bool = False,
) -> BisectResult:
    """Find the first commit of the working folder's repository that is a regression against a good one.

    Each commit runs in a temporary worktree, against the good one, as in `bench_ab`. Your files stay as they are.

    Args:
        good: A commit that was fast.
        bad: A later one that is slow.
        candidate: A shell command that prints the step line, run at each commit. By default the built-in job.
        measure: What got worse: "time" or "memory".
        tolerance: The growth that is still good: a fraction below 1, or a percentage such as "5%".
        allow: Parts of the workload that may differ between commits.
        output: An empty or new folder for the results. By default a new one in bench-results/.
        max_runs: The most runs of each side, in each comparison.
        max_seconds: After a comparison's first three pairs of runs, start none that would end later than this.
        timeout: Fail a run that takes more seconds than this.
        skip_steps: How many warm-up steps are left out. By default the job's own number, or 2 lines of a log.
        in_turns: Run one whole job after the other, and not a step of each at a time.
    """
    refuse_empty({"--candidate": candidate})
    one_of(MEASURES)("measure", measure)
    allowed_growth = read_option("tolerance", tolerance, fraction)
    if allowed_growth == math.inf:
        raise UserError("With --tolerance inf no commit is slow. Give the growth that is still good, such as 5%.")
    rules = bisect.rules_for(MEASURES[measure], allowed_growth, allowed_keys(allow))
    budget = read_budget(max_runs, max_seconds, timeout, skip_steps, in_turns)
    checkout = find_checkout("bench bisect")
    commits = bisect.line_of_commits(checkout, good, bad)
    folder = new_results_folder(optional_path(output), "bisect")

    comparisons = 1 + math.ceil(math.log2(len(commits) - 1))
    say(f"Commits after GOOD: {len(commits) - 1}. Comparisons to expect: {comparisons}.")
    with (
        command_or_builtin(candidate) as command,
        bisect.comparisons_with(checkout, commits[0], command, rules, budget) as compare,
    ):
        trials = _Trials(checkout, commits, MEASURES[measure], compare, folder)
        verdict = trials.judge(len(commits) - 1)
        suspects = bisect.search(len(commits), trials.judge_or_skip) if verdict == REGRESSION else None

    suspect_commits = [commits[place] for place in suspects.places] if suspects else []
    trials.write(suspect_commits)
    ratios = {commits[place]: finding.ratio for place, finding in sorted(trials.findings.items())}
    job_flags = hints.candidate_flags(candidate) if candidate else []
    job_flags += [f"--allow={key}" for key in allowed_keys(allow)]
    lines = [f"job: {trials.job}", *trials.table(), "", *_conclusion(trials, suspects, allowed_growth, job_flags)]
    return BisectResult(verdict, suspect_commits, ratios, folder, "\n".join(printable(line) for line in lines))


@dataclass
class _Trials:
    """The comparisons with GOOD, by their commit's place in `commits`."""

    checkout: Path
    commits: list[str]
    measure: str
    compare: Callable[[str, Path], bisect.Measured]
    output: Path
    job: str = ""
    findings: dict[int, Finding] = field(default_factory=dict)

    def name(self, place: int) -> str:
        return describe_commit(self.checkout, self.commits[place])

    def judge(self, place: int) -> Verdict:
        say(printable(f"{self.name(place)} against GOOD"))
        folder = self.output / f"{len(self.findings) + 1:02d}-{short(self.commits[place])}"
        comparison, runs = self.compare(self.commits[place], folder)
        write_results(folder, [RunGroup(side, runs[side]) for side in SIDES], comparison)
        finding = bisect.finding_of(comparison, self.measure)
        say(f"  {finding.status}: {finding.text}")
        self.job = comparison.job
        self.findings[place] = finding
        return finding.status

    def judge_or_skip(self, place: int) -> Verdict:
        try:
            return self.judge(place)
        except UserError as error:
            say(f"  skipped: {error}")
            self.findings[place] = Finding(self.measure, UNCLEAR, str(error))
            return UNCLEAR

    def table(self) -> list[str]:
        lines = []
        for place, finding in sorted(self.findings.items()):
            growth = f"{finding.ratio - 1:+.1%}" if finding.ratio else ""
            lines.append(f"  {_outcome(finding):<10}{growth:>8}  {self.name(place)}")
        return lines

    def write(self, suspects: list[str]) -> None:
        tried = [
            {"commit": self.commits[place], "outcome": _outcome(finding), "ratio": finding.ratio}
            for place, finding in sorted(self.findings.items())
        ]
        content = {
            "format_version": _FORMAT_VERSION,
            "good": self.commits[0],
            "bad": self.commits[-1],
            "measure": self.measure,
            "suspects": suspects,
            "tried": tried,
        }
        write_json(self.output / "bisect.json", content)


def _outcome(finding: Finding) -> str:
    if finding.ratio is None:
        return "failed"
    return {PASS: "good", REGRESSION: "bad", UNCLEAR: "too noisy"}[finding.status]


def _conclusion(trials: _Trials, suspects: bisect.Suspects | None, tolerance: float, job_flags: list[str]) -> list[str]:
    last = len(trials.commits) - 1
    if suspects is None and trials.findings[last].status == PASS:
        return [f"BAD is no regression: its {trials.measure} is within {100 * tolerance:g}% of GOOD's, on this job."]
    if suspects is None:
        return ["Too noisy to tell whether BAD is a regression. Raise --max-runs, or lower --tolerance."]
    if len(suspects.places) > 1:
        lines = ["The first bad commit is one of these:", *(f"  {trials.name(place)}" for place in suspects.places)]
        if any(trials.findings[place].ratio for place in suspects.places[:-1]):
            lines.append("Raise --max-runs, or choose a --tolerance that is further from their ratios.")
        return lines

    place = suspects.first_bad
    commit = trials.commits[place]
    in_all = bisect.growth_between(trials.findings, 0, place)
    own = bisect.growth_between(trials.findings, suspects.last_good, place)
    later = bisect.growth_between(trials.findings, place, last)
    lines = [
        f"First bad commit: {trials.name(place)}",
        f"Its {trials.measure} is {in_all:+.1%} against GOOD, and about {own:+.1%} against the commit before it.",
    ]
    if later > tolerance:
        command = hints.bisect_command(commit, trials.commits[last], job_flags, trials.measure, tolerance)
        lines.append(f"Later commits add about {later:+.1%}. To search those: {command}")
    before = trials.commits[suspects.last_good]
    for merged in parents_of(trials.checkout, commit):
        fork = run_git(trials.checkout, "merge-base", before, merged)
        if fork and fork != merged:
            command = hints.bisect_command(fork, merged, job_flags, trials.measure, tolerance)
            lines.append(f"It is a merge. To search the merged branch: {command}")
    return lines
