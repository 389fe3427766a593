"""What the `bench` functions that time or count a job return."""

from dataclasses import dataclass, field
from pathlib import Path

from paddle_trainers.bench.gate.verdict import Comparison, Verdict
from paddle_trainers.bench.records.measures import STEP_TIME
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.figures import figures_of
from paddle_trainers.bench.reports.summaries import terminal_summary


@dataclass(frozen=True)
class BenchResult:
    """What `bench_run` and `bench_report` return. Printing it gives the command's table.

    Attributes:
        groups: Each job's `label` and its `runs`.
        comparison: That of a stored comparison, if the report is of one.
        report: The HTML page. The other files are beside it. None if nothing was written.
        failed: The error of each variant of a sweep that failed, by its label. Its earlier runs are in `groups`.
    """

    groups: list[RunGroup]
    comparison: Comparison | None
    report: Path | None
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def figures(self) -> dict[str, dict[str, float]]:
        """By each job's label, the means over its runs, after warm-up, of those of these figures that they have:
        `tokens_per_second`, `ips`, `step_ms`, `peak_memory_mb`, `gflops`, `matmul_percent`, `padding_percent`, `loss`.
        """
        return {
            group.label: {name: figure.value for name, figure in figures_of(group.runs).items()}
            for group in self.groups
        }

    def __str__(self) -> str:
        return terminal_summary([group for group in self.groups if group.runs], self.comparison)


@dataclass(frozen=True)
class GateResult(BenchResult):
    """What `bench_ab`, `bench_compare` and `bench_count` return: a `BenchResult` with a verdict.

    The groups are "base" and "candidate", and counted work has none. `comparison.findings` has each measure's `name`,
    `status` and `ratio`, with the ends of that ratio's interval as `low` and `high`.
    """

    comparison: Comparison

    @property
    def verdict(self) -> Verdict:
        """One of "pass", "regression" and, where the runs are too noisy to tell, "unclear"."""
        return self.comparison.verdict

    @property
    def ratios(self) -> dict[str, float]:
        """Candidate over base, by measure, such as "peak memory" or "matmul flops". Above 1 is worse."""
        return {finding.name: finding.ratio for finding in self.comparison.findings if finding.ratio is not None}

    @property
    def ratio(self) -> float | None:
        """That of the step time. None for counted work."""
        return self.ratios.get(STEP_TIME)
