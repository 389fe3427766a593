"""What a comparison found, and the exit status that goes with it."""

from dataclasses import dataclass, field

PASS, REGRESSION, UNCLEAR = "pass", "regression", "unclear"
EXIT_STATUS = {PASS: 0, REGRESSION: 1, UNCLEAR: 3}
HEADLINES = {PASS: "No regression", REGRESSION: "Regression", UNCLEAR: "Too noisy to tell"}


@dataclass(frozen=True)
class Finding:
    """One measure. `ratio` is candidate over base, between `low` and `high`; above 1 is worse."""

    name: str
    status: str
    text: str
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    tolerance: float | None = None
    runs_needed: int | None = None


@dataclass(frozen=True)
class Comparison:
    findings: list[Finding]
    evidence: str  # how many runs, and how they were judged
    phases: dict[str, list[float]] = field(default_factory=dict)  # seconds per step: [base, candidate]
    moved_phases: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        statuses = {finding.status for finding in self.findings}
        return next((status for status in (REGRESSION, UNCLEAR) if status in statuses), PASS)

    @property
    def headline(self) -> str:
        causes = [finding.name for finding in self.findings if finding.status == self.verdict != PASS]
        return HEADLINES[self.verdict] + (f": {', '.join(causes)}" if causes else "")
