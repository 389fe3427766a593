"""What a comparison found, and the exit status that goes with it."""

from dataclasses import dataclass, field
from typing import Final, Literal

Verdict = Literal["pass", "regression", "unclear"]
PASS: Final = "pass"
REGRESSION: Final = "regression"
UNCLEAR: Final = "unclear"

EXIT_STATUS = {PASS: 0, REGRESSION: 1, UNCLEAR: 3}
_HEADLINES = {PASS: "No regression", REGRESSION: "Regression", UNCLEAR: "Too noisy to tell"}


# comparison.json stores the fields of these two classes by name.
@dataclass(frozen=True)
class Finding:
    """One measure. `ratio` is candidate over base, between `low` and `high`; above 1 is worse."""

    name: str
    status: Verdict
    text: str
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    tolerance: float | None = None
    runs_needed: int | None = None
    standard_error: float | None = None  # of the ratio's logarithm; release 0.1.0 did not say


@dataclass(frozen=True)
class Comparison:
    findings: list[Finding]
    evidence: str  # how many runs, and how they were judged
    phases: dict[str, list[float]] = field(default_factory=dict)  # seconds per step: [base, candidate]
    moved_phases: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    job: str = ""  # what was measured; release 0.1.0 did not say
    commits: dict[str, str | None] = field(default_factory=dict)  # of "base" and "candidate"
    dirty: dict[str, bool] = field(default_factory=dict)  # whether `ab` found uncommitted edits on that side
    command: str | None = None  # the candidate's, without secrets, if `ab` ran it and it is not the built-in job

    @property
    def verdict(self) -> Verdict:
        """The worst of the findings."""
        statuses = {finding.status for finding in self.findings}
        if REGRESSION in statuses:
            return REGRESSION
        if UNCLEAR in statuses:
            return UNCLEAR
        return PASS

    @property
    def headline(self) -> str:
        if self.verdict == PASS:
            return _HEADLINES[PASS]
        causes = [finding.name for finding in self.findings if finding.status == self.verdict]
        return f"{_HEADLINES[self.verdict]}: {', '.join(causes)}"
