"""What a history shows, in words that the terminal and the page share."""

import math
from collections.abc import Sequence

from paddle_trainers.bench.gate import hints
from paddle_trainers.bench.gate.job_name import BUILTIN_JOB
from paddle_trainers.bench.git import short
from paddle_trainers.bench.history.changes import Change
from paddle_trainers.bench.history.series import JobSeries
from paddle_trainers.bench.history.trends import MIN_RAW_RESULTS, Move, Point, Trend
from paddle_trainers.console import printable

_MAX_LOG_RATIO = 50.0
_MAX_CHANGES_PRINTED = 8


def terminal_summary(judged: Sequence[JobSeries]) -> str:
    lines = []
    for series in judged:
        lines.append(f"{series.job} ({describe_series(series)})")
        for trend in series.trends:
            lines.append(f"  {status(trend):<12}{trend.measure}: {describe_trend(trend)}")
            details = [f"change {describe_move(move)}" for move in trend.changes[-_MAX_CHANGES_PRINTED:]]
            lines.extend(f"{'':<14}{text}" for text in (*details, *advice(series, trend)))
        lines.append("")
    lines.append(headline(judged))
    return "\n".join(printable(line) for line in lines)


def headline(judged: Sequence[JobSeries]) -> str:
    measures = dict.fromkeys(trend.measure for series in judged for trend in series.trends if trend.drifted)
    return f"Drift: {', '.join(measures)}" if measures else "No drift found"


def status(trend: Trend) -> str:
    if trend.drifted:
        return "drift"
    if trend.is_unclear:
        return "unclear"
    return "no drift" if trend.total or trend.accepted else "not judged"


def describe_series(series: JobSeries) -> str:
    count = len(series.results)
    kind = "comparison" if series.compared else "result"
    base = "" if series.compared else " with no base"
    return f"{series.results[0].workload}; {count:,} {kind}{'' if count == 1 else 's'}{base}"


def describe_trend(trend: Trend) -> str:
    limit = f"limit {percent(math.log1p(trend.tolerance))}" if trend.tolerance < math.inf else "no limit"
    if trend.rise and trend.drifted:
        return f"{describe_move(trend.rise)}, {limit}."
    if trend.total:
        accepted = " The drift before that was accepted." if trend.accepted else ""
        return f"{describe_move(trend.total)}, {limit}.{accepted}"
    if trend.accepted:
        return f"accepted as it is at {name_of(trend.accepted)}."
    if trend.latest.base:
        return "the latest result is of the first commit."
    return f"that takes {MIN_RAW_RESULTS} results of this machine and workload, not {len(trend.line)}."


def advice(series: JobSeries, trend: Trend) -> list[str]:
    job_flags = [] if series.job == BUILTIN_JOB else hints.candidate_flags(series.command)
    sentences = []
    if trend.rise and trend.drifted:
        good = trend.rise.start.commit
        bad = trend.rise.end.commit
        if good and bad and good != bad:
            command = hints.bisect_command(good, bad, job_flags, trend.measure, trend.tolerance)
            sentences.append(f"To find the first commit beyond the limit: {command}")
    elif trend.total and trend.is_unclear:
        sentence = "That is beyond the limit, but may be noise."
        start = trend.total.start.commit
        if start and trend.latest.base:
            sentence += f" To settle it, record one {hints.ab_command(start, job_flags)}"
        sentences.append(sentence)
    if trend.gaps:
        sentences.append(f"Gaps between the compared commits, in which a change would be missed: {trend.gaps}.")
    return sentences


def describe_move(move: Move) -> str:
    return f"{percent(move.change.size)} ({interval(move.change)}) from {name_of(move.start)} to {name_of(move.end)}"


def interval(change: Change) -> str:
    return f"{percent(change.low)} to {percent(change.high)}"


def name_of(point: Point) -> str:
    if point.commit:
        return short(point.commit)
    return f"result {point.number}" if point.number else "the base"


def percent(log_ratio: float) -> str:
    return f"{as_percent(log_ratio):+.1f}%"


def as_percent(log_ratio: float) -> float:
    return round(100 * math.expm1(min(log_ratio, _MAX_LOG_RATIO)), 1) + 0  # adding zero turns -0.0 into 0.0
