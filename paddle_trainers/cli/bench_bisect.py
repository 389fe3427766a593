"""`paddle-trainers bench bisect`: find the first slow commit."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from paddle_trainers.bench.gate.ab import SIDES
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.gate.verdict import EXIT_STATUS, PASS, REGRESSION, UNCLEAR, Finding, Verdict
from paddle_trainers.bench.git import describe_commit, find_checkout, parents_of, run_git, short
from paddle_trainers.bench.launch import bisect
from paddle_trainers.bench.launch.builtin import command_or_builtin
from paddle_trainers.bench.records.measures import PEAK_MEMORY, STEP_TIME
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.results import new_results_folder, write_results
from paddle_trainers.console import printable, say
from paddle_trainers.errors import UserError
from paddle_trainers.storage import write_json

STATUSES = "exit status: 0 found, 1 BAD is no regression, 2 bad input or a failed job, 3 too noisy, or several suspects"
_FORMAT_VERSION = 1
_MEASURES = {"time": STEP_TIME, "memory": PEAK_MEMORY}


def add_options(parser: argparse.ArgumentParser, fraction: Callable[[str], float]) -> None:
    parser.add_argument("good", metavar="GOOD", help="a commit that was fast")
    parser.add_argument("bad", metavar="BAD", help="a later one that is slow")
    purpose = "a shell command that prints the step line, run at each commit (default: the built-in job)"
    parser.add_argument("--candidate", metavar="CMD", help=purpose)
    parser.add_argument("--measure", choices=_MEASURES, default="time", help="what got worse (default: %(default)s)")
    purpose = f"growth over GOOD that is still good, as {Rules.tolerance} or {Rules.tolerance:.0%}% (the default)"
    parser.add_argument("--tolerance", type=fraction, default=Rules.tolerance, metavar="X", help=purpose)
    purpose = "compare although this part of the workload differs; may be repeated"
    parser.add_argument("--allow", action="append", default=[], metavar="KEY", help=purpose)


def main(options: argparse.Namespace) -> int:
    if options.tolerance == math.inf:
        raise UserError("With --tolerance inf no commit is slow. Give the growth that is still good, such as 5%.")
    checkout = find_checkout("bench bisect")
    commits = bisect.line_of_commits(checkout, options.good, options.bad)
    measure = _MEASURES[options.measure]
    rules = bisect.rules_for(measure, options.tolerance, tuple(options.allow))
    output = new_results_folder(options.output, "bisect")

    comparisons = 1 + math.ceil(math.log2(len(commits) - 1))
    say(f"Commits after GOOD: {len(commits) - 1}. Comparisons to expect: {comparisons}.")
    with (
        command_or_builtin(options.candidate) as command,
        bisect.comparisons_with(checkout, commits[0], command, rules, options.budget) as compare,
    ):
        trials = _Trials(checkout, commits, measure, compare, output)
        verdict = trials.judge(len(commits) - 1)
        suspects = bisect.search(len(commits), trials.judge_or_skip) if verdict == REGRESSION else None

    trials.write(suspects)
    lines = [*trials.table(), "", *_conclusion(trials, suspects, options.tolerance), f"results: {output}"]
    say("\n".join(printable(line) for line in ["", f"job: {trials.job}", *lines]))
    if suspects:
        return 0 if len(suspects.places) == 1 else EXIT_STATUS[UNCLEAR]
    return 1 if verdict == PASS else EXIT_STATUS[UNCLEAR]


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

    def write(self, suspects: bisect.Suspects | None) -> None:
        tried = [
            {"commit": self.commits[place], "outcome": _outcome(finding), "ratio": finding.ratio}
            for place, finding in sorted(self.findings.items())
        ]
        content = {
            "format_version": _FORMAT_VERSION,
            "good": self.commits[0],
            "bad": self.commits[-1],
            "measure": self.measure,
            "suspects": [self.commits[place] for place in suspects.places] if suspects else [],
            "tried": tried,
        }
        write_json(self.output / "bisect.json", content)


def _outcome(finding: Finding) -> str:
    if finding.ratio is None:
        return "failed"
    return {PASS: "good", REGRESSION: "bad", UNCLEAR: "too noisy"}[finding.status]


def _conclusion(trials: _Trials, suspects: bisect.Suspects | None, tolerance: float) -> list[str]:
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
        rest = f"{short(commit)} {short(trials.commits[last])}"
        lines.append(f"Later commits add about {later:+.1%}. To search those: bench bisect {rest}")
    before = trials.commits[suspects.last_good]
    for merged in parents_of(trials.checkout, commit):
        fork = run_git(trials.checkout, "merge-base", before, merged)
        if fork and fork != merged:
            lines.append(f"It is a merge. To search the merged branch: bench bisect {short(fork)} {short(merged)}")
    return lines
