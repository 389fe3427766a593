"""The lines of a history file. docs/reference/files.md says what each field means."""

from typing import Annotated, Final, Literal

from pydantic import AwareDatetime, BaseModel, Field

from paddle_trainers.bench.gate.verdict import Verdict
from paddle_trainers.bench.records.measures import PEAK_MEMORY, STEP_TIME

FORMAT_VERSION: Final = 1
# The measures that can drift, and the figure that holds each.
FIGURE_OF = {STEP_TIME: "step_ms", PEAK_MEMORY: "peak_memory_mb"}

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Spread = Annotated[float, Field(ge=0, lt=1000)]


class Figure(BaseModel):
    value: Positive
    standard_error: Spread | None = None  # of the logarithm, and so about a fraction; None with one run


class Side(BaseModel):
    """The runs of one commit."""

    commit: str | None = None
    dirty: bool = False
    runs: int = Field(ge=1)
    figures: dict[str, Figure]


class Ancestor(BaseModel):
    """The nearest commit at or before a base that the history knew when the result was recorded."""

    commit: str
    distance: int  # in commits; 0 if it has the base's very files, as a pull request has those of its squashed commit


class Result(BaseModel):
    """A comparison or, with no `base`, the runs of one job."""

    format_version: Literal[1] = FORMAT_VERSION
    kind: Literal["result"] = "result"
    id: str
    time: AwareDatetime
    job: str
    workload: str
    machine: str | None = None
    setup: str = ""  # a digest of all that must be equal for raw figures to be comparable
    candidate: Side
    base: Side | None = None
    ratios: dict[str, Figure] = {}  # candidate over base, by measure
    verdict: Verdict | None = None
    tree: str | None = None  # git's name for the candidate's files
    follows: Ancestor | None = None
    command: str | None = None  # the candidate's, if it is known

    @property
    def series(self) -> tuple[str, str, bool]:
        return self.job, self.workload, self.base is not None

    @property
    def links_commits(self) -> bool:
        """Whether the ratio is that of one commit to another, so that later ratios can build on it."""
        if self.base is None or self.base.dirty or self.candidate.dirty:
            return False
        return bool(self.base.commit and self.candidate.commit and self.base.commit != self.candidate.commit)


class Acceptance(BaseModel):
    """From now on, a measure's drift counts from this result."""

    format_version: Literal[1] = FORMAT_VERSION
    kind: Literal["accepted"] = "accepted"
    id: str
    time: AwareDatetime
    result: str  # its id
    measure: str


Entry = Result | Acceptance
