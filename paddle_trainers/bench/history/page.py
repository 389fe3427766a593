"""A history as one self-contained page, in the style of report.html."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.git import short
from paddle_trainers.bench.history import sentences
from paddle_trainers.bench.history.entries import FIGURE_OF, Result, Side
from paddle_trainers.bench.history.series import JobSeries
from paddle_trainers.bench.history.trends import Point, Trend
from paddle_trainers.bench.records.measures import PEAK_MEMORY, STEP_TIME
from paddle_trainers.bench.reports.charts import LineChart, Series, line_chart
from paddle_trainers.bench.reports.page import render_page

_UNITS = {STEP_TIME: "ms", PEAK_MEMORY: "MB"}
# Places in the palette of report.css.
_LINE = 0
_WORSE = 1
_BETTER = 2
_ACCEPTED = 4
_ASIDE = 7
_MACHINE_COLOURS = (6, 3, 5)
_KEYS = {_WORSE: "change for the worse", _BETTER: "for the better", _ACCEPTED: "accepted", _ASIDE: "other branch"}
_MAX_DOTS = 40
_MAX_ROWS = 200


@dataclass(frozen=True)
class Section:
    series: JobSeries
    charts: list[LineChart]
    legend: list[tuple[str, int]]  # label and colour
    changes: list[list[str]]
    results: list[list[str]]


def render_history(name: str, judged: Sequence[JobSeries]) -> str:
    times = [result.time for series in judged for result in series.results]
    return render_page(
        Path(__file__).with_name("history.html.jinja"),
        name=name,
        period=f"{min(times):%Y-%m-%d} to {max(times):%Y-%m-%d}",
        sections=[_section(series) for series in judged],
        headline=sentences.headline(judged),
        sentences=sentences,
        alone=False,
    )


def _section(series: JobSeries) -> Section:
    machines = _machine_colours(series.results)
    charts = []
    for trend in series.trends:
        charts.append(_trend_chart(trend))
        charts.append(_raw_chart(series.results, trend.measure, machines))
    drawn = [chart for chart in charts if chart]
    used = {line.colour for chart in drawn for line in chart.lines if line.marks}
    legend = [(label, colour) for colour, label in _KEYS.items() if colour in used]
    legend += [(machine or "machine not recorded", colour) for machine, colour in machines.items()]
    return Section(series, drawn, legend, _changes_table(series), _results_table(series))


def _trend_chart(trend: Trend) -> LineChart | None:
    lines = [_curve(trend.measure, _LINE, sorted(trend.line, key=lambda point: point.number))]
    lines += [_curve(sentences.name_of(point), _ASIDE, [point]) for point in trend.aside[-_MAX_DOTS:]]
    if len(trend.line) <= _MAX_DOTS:
        lines += [_curve(sentences.name_of(point), _LINE, [point]) for point in trend.line]
    for move in trend.changes:
        colour = _WORSE if move.change.size > 0 else _BETTER
        stretch = trend.line[move.change.start : move.change.end + 1]
        lines.append(_curve(sentences.describe_move(move), colour, stretch))
        lines.append(_curve(sentences.name_of(move.end), colour, [move.end]))
    if trend.accepted:
        lines.append(_curve(f"accepted at {sentences.name_of(trend.accepted)}", _ACCEPTED, [trend.accepted]))
    limit = _limit(trend)
    chart = line_chart(f"{trend.measure.capitalize()}, % against the start", limit + lines)
    return replace(chart, remark="dashed: the limit") if chart and limit else chart


def _limit(trend: Trend) -> list[Series]:
    """The tolerance, above the point that the verdict counts from."""
    judged = trend.rise if trend.drifted else trend.total
    if judged is None or trend.tolerance == math.inf:
        return []
    level = judged.start.level + math.log1p(trend.tolerance)
    ends = [replace(point, level=level) for point in (judged.start, trend.line[-1])]
    return [_curve("limit", _ASIDE, ends)]


def _curve(label: str, colour: int, points: Sequence[Point]) -> Series:
    numbers = np.array([point.number for point in points], dtype=float)
    return Series(label, colour, numbers, np.array([sentences.as_percent(point.level) for point in points]))


def _machine_colours(results: Sequence[Result]) -> dict[str | None, int]:
    machines = dict.fromkeys(result.machine for result in results)
    return {machine: _MACHINE_COLOURS[index % len(_MACHINE_COLOURS)] for index, machine in enumerate(machines)}


def _raw_chart(results: Sequence[Result], measure: str, machines: dict[str | None, int]) -> LineChart | None:
    """A line for each machine and workload."""
    name = FIGURE_OF[measure]
    by_setup: dict[tuple[str | None, str], list[tuple[int, float]]] = {}
    for number, result in enumerate(results, 1):
        if name in result.candidate.figures:
            value = result.candidate.figures[name].value
            by_setup.setdefault((result.machine, result.setup), []).append((number, value))
    lines = []
    for (machine, _), points in by_setup.items():
        numbers, values = np.array(points, dtype=float).T
        lines.append(Series(machine or measure, machines[machine], numbers, values))
    return line_chart(f"{measure.capitalize()} as measured, {_UNITS[measure]}", lines, from_zero=True)


def _changes_table(series: JobSeries) -> list[list[str]]:
    table = [["change point", "result", "from", "to", "change", "99% interval"]]
    for trend in series.trends:
        for move in trend.changes:
            commits = [sentences.name_of(move.start), sentences.name_of(move.end)]
            sizes = [sentences.percent(move.change.size), sentences.interval(move.change)]
            table.append([trend.measure, str(move.end.number), *commits, *sizes])
    return table


def _results_table(series: JobSeries) -> list[list[str]]:
    """Newest first, without the columns that no result fills."""
    numbered = list(enumerate(series.results, 1))[-_MAX_ROWS:]
    rows = [_result_cells(number, result) for number, result in reversed(numbered)]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [headings, *([row[heading] for heading in headings] for row in rows)]


def _result_cells(number: int, result: Result) -> dict[str, str]:
    cells = {
        "result": str(number),
        "measured, UTC": f"{result.time:%Y-%m-%d %H:%M}",
        "base": _commit_cell(result.base),
        "commit": _commit_cell(result.candidate),
        "runs": str(result.candidate.runs),
    }
    for measure, name in FIGURE_OF.items():
        figure = result.candidate.figures.get(name)
        ratio = result.ratios.get(measure)
        cells[f"{measure}, {_UNITS[measure]}"] = format_number(figure.value) if figure else ""
        cells[f"{measure} against base"] = sentences.percent(math.log(ratio.value)) if ratio else ""
    cells["gate"] = result.verdict or ""
    return cells


def _commit_cell(side: Side | None) -> str:
    if side is None or side.commit is None:
        return ""
    return f"{short(side.commit)}, edited" if side.dirty else short(side.commit)
