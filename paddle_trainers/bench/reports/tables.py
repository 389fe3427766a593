"""The tables of a report, as text that any format can lay out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.gate.verdict import Comparison
from paddle_trainers.bench.records.runs import RunGroup
from paddle_trainers.bench.reports.figures import MEASURES, figures_of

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
        cells = [_cell(column.get(key, "")) for column in columns]
        table.append([key, *cells])
    return table


def _cell(value: object) -> str:
    if isinstance(value, float):
        return format_number(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:_MAX_CELL_LENGTH]
