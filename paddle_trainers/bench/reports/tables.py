"""The tables of a report, as text that any format can lay out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from paddle_trainers.bench.formatting import format_change, format_number
from paddle_trainers.bench.gate.verdict import Comparison
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.changes import find_changes
from paddle_trainers.bench.reports.figures import MEASURES, figures_of
from paddle_trainers.bench.reports.scores import group_scores, score_title

Table = list[list[str]]  # the first row holds the headings

_MAX_CELL_LENGTH = 2000


def figures_table(groups: Sequence[RunGroup]) -> Table:
    """A row per group, and a column for each measure that any of them has."""
    group_figures = [figures_of(group.runs) for group in groups]
    names = [name for name in MEASURES if any(name in figures for figures in group_figures)]
    units = [MEASURES[name].unit for name in names]

    table = [["job", "runs", *units]]
    for group, figures in zip(groups, group_figures, strict=True):
        cells = [str(figures.get(name, "")) for name in names]
        table.append([group.label, str(len(group.runs)), *cells])
    return table


def pair_table(pair: Sequence[RunGroup], *, with_change: bool) -> Table:
    """The figures of two groups, with a row for each measure, which fits a narrow page."""
    table = [list(row) for row in zip(*figures_table(pair), strict=True)]
    table[0][0] = ""
    if with_change:
        old, new = (figures_of(group.runs) for group in pair)
        shared = old.keys() & new.keys()
        changes = {MEASURES[name].unit: _change(old[name].value, new[name].value) for name in shared}
        table[0].append("change")
        for row in table[1:]:
            row.append(changes.get(row[0], ""))
    return table


def scores_table(groups: Sequence[RunGroup]) -> Table | None:
    """A column for each group, and of two groups their difference. None unless one was evaluated."""
    scores = [group_scores(group) for group in groups]
    names = list(dict.fromkeys(name for each in scores for name in each))
    if set(names) <= {"train_loss"}:
        return None
    is_pair = len(groups) == 2
    table = [["score", *(group.label for group in groups)]]
    if is_pair:
        table[0].append("change")
    for name in names:
        row = [score_title(name), *(cell_text(each.get(name, "")) for each in scores)]
        if is_pair:
            row.append(_difference(scores[0].get(name), scores[1].get(name)))
        table.append(row)
    return table


def changes_table(groups: Sequence[RunGroup]) -> Table | None:
    rows = [[key, *map(cell_text, values)] for key, values in find_changes(groups).items()]
    return [["setting", *(group.label for group in groups)], *rows] if rows else None


def _change(old: float, new: float) -> str:
    if old == new:
        return "same"
    return format_change(new / old) if old > 0 and new >= 0 else ""


def _difference(old: float | None, new: float | None) -> str:
    if old is None or new is None:
        return ""
    if format_number(old) == format_number(new):
        return "same"
    return f"{'+' if new > old else '-'}{format_number(abs(new - old))}"


def phase_table(comparison: Comparison) -> Table:
    table = [["phase", "base ms", "candidate ms", "change ms"]]
    for name, (old, new) in comparison.phases.items():
        change = round((new - old) * 1000, 1) + 0  # adding zero turns -0.0 into 0.0
        table.append([name, f"{old * 1000:.1f}", f"{new * 1000:.1f}", f"{change:+.1f}"])
    return table


def fusion_table(fusion: dict[str, Any]) -> Table:
    """One fusion of fusion_attention.json: its mean attention to each member at each site."""
    table = [["layer", *fusion["members"]]]
    for site, weights in fusion["sites"].items():
        cells = [f"{weight:.1%}" for weight in weights]
        table.append([site.replace("_", " "), *cells])
    return table


def side_by_side(corner: str, groups: Sequence[RunGroup], columns: Sequence[Mapping[str, object]]) -> Table | None:
    """A column of values for each group, with a row for each key of any. None if there is no key."""
    keys = dict.fromkeys(key for column in columns for key in column)
    if not keys:
        return None
    labels = [group.label for group in groups]
    table = [[corner, *labels]]
    for key in keys:
        cells = [cell_text(column.get(key, "")) for column in columns]
        table.append([key, *cells])
    return table


def cell_text(value: object) -> str:
    if isinstance(value, float):
        return format_number(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text[:_MAX_CELL_LENGTH]
