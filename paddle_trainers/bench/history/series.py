"""A history's results, sorted into one series for each job, and judged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from paddle_trainers.bench.history.entries import Acceptance, Entry, Result
from paddle_trainers.bench.history.trends import Trend, trend_of_figures, trend_of_ratios


@dataclass(frozen=True)
class JobSeries:
    """The comparisons of one job, or its runs with no base."""

    results: list[Result]  # oldest first
    trends: list[Trend]

    @property
    def job(self) -> str:
        return self.results[0].job

    @property
    def command(self) -> str | None:
        """The latest that was recorded."""
        return next((result.command for result in reversed(self.results) if result.command), None)

    @property
    def compared(self) -> bool:
        return self.results[0].base is not None

    @property
    def drifted(self) -> bool:
        return any(trend.drifted for trend in self.trends)

    @property
    def is_unclear(self) -> bool:
        return any(trend.is_unclear for trend in self.trends)


def judge_history(entries: Sequence[Entry], tolerances: Mapping[str, float]) -> list[JobSeries]:
    """`entries` are oldest first, and `tolerances` are by measure. The series that drifted come first."""
    grouped: dict[tuple[str, str, bool], list[Result]] = {}
    for entry in entries:
        if isinstance(entry, Result):
            grouped.setdefault(entry.series, []).append(entry)
    acceptances = [entry for entry in entries if isinstance(entry, Acceptance)]

    judged = []
    for results in grouped.values():
        trend_of = trend_of_ratios if results[0].base else trend_of_figures
        trends = []
        for measure, tolerance in tolerances.items():
            trend = trend_of(results, measure, tolerance, _last_accepted(results, acceptances, measure))
            if trend:
                trends.append(trend)
        judged.append(JobSeries(results, trends))
    return sorted(judged, key=lambda series: not series.drifted)


def accept_drifts(judged: Sequence[JobSeries]) -> list[Acceptance]:
    """An entry for each measure that drifted. The others go on adding up."""
    now = datetime.now(timezone.utc)
    drifts = [trend for series in judged for trend in series.trends if trend.drifted]
    return [
        Acceptance(id=f"{trend.latest.id} {trend.measure}", time=now, result=trend.latest.id, measure=trend.measure)
        for trend in drifts
    ]


def _last_accepted(results: Sequence[Result], acceptances: Sequence[Acceptance], measure: str) -> Result | None:
    by_id = {result.id: result for result in results}
    accepted = [by_id[item.result] for item in acceptances if item.measure == measure and item.result in by_id]
    return accepted[-1] if accepted else None
