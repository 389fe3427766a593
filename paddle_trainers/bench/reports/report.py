"""report.html: one self-contained page, with no script, for one run, many runs or a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.gate.verdict import Comparison
from paddle_trainers.bench.records.folders import read_output_dir
from paddle_trainers.bench.records.outputs import read_final_results, read_fusion_attention
from paddle_trainers.bench.records.runs import MeasuredRun, RunGroup, shared_phases
from paddle_trainers.bench.reports.curves import report_charts
from paddle_trainers.bench.reports.figures import MEASURES, figures_of, model_name
from paddle_trainers.bench.reports.interval_plot import interval_plot
from paddle_trainers.bench.reports.page import TEMPLATE_FOLDER, render_page
from paddle_trainers.bench.reports.samples import BestAndWorst, best_and_worst
from paddle_trainers.bench.reports.tables import Table, figures_table, fusion_table, phase_table, side_by_side
from paddle_trainers.storage import write_text

REPORT_NAME = "report.html"

_GENERATED_FILES = {"generated_output.json": "Evaluation rows", "test_output.json": "Test rows"}
_TILE_SCORES = {
    "eval_loss": "eval loss",
    "eval_ppl": "eval perplexity",
    "eval_rougel": "ROUGE-L",
    "eval_bleu4": "BLEU-4",
    "eval_accuracy": "accuracy",
}
_TILE_MEASURES = ("tokens_per_second", "ips", "peak_memory_mb", "matmul_percent", "loss")
_MAX_SCORE_TILES = 4
_MAX_TILES = 8
# The folded tables at the end of the page, and the fields of benchmark.json in each.
_DETAILS = {
    "Machine and versions": ("machine", "device", "ranks", "threads", "versions", "commit", "dirty"),
    "Workload": ("workload", "tokens", "warmup_steps", "slowest_rank", "counted_work"),
    "Settings": ("config",),
}
_FIELDS_SHOWN_WITH_PREFIX = ("tokens", "counted_work")


@dataclass(frozen=True)
class PhaseBar:
    label: str
    parts: dict[str, float]  # milliseconds per step, by phase

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def write_run_report(output_dir: Path) -> Path:
    """Write report.html from whichever of a run's result files are in `output_dir`."""
    path = output_dir / REPORT_NAME
    write_text(path, render_report([read_output_dir(output_dir)]))
    return path


def render_report(groups: Sequence[RunGroup], comparison: Comparison | None = None) -> str:
    alone = len(groups) == 1
    timed = [group for group in groups if group.runs and group.runs[0].num_measured_steps]
    results = [read_final_results(group.folder) for group in groups]
    return render_page(
        TEMPLATE_FOLDER / "report.html.jinja",
        alone=alone,
        title=_title(groups, comparison),
        subtitle=_subtitle(timed[-1].runs[0]) if timed else "",
        comparison=comparison,
        interval_plot=interval_plot,
        tiles=_tiles(groups[0], results[0]) if alone else [],
        legend=[] if alone else [group.label for group in groups],
        charts=report_charts(groups),
        phases=_phase_bars(timed),
        phase_table=phase_table(comparison) if comparison and comparison.phases else None,
        fusions=_fusion_sections(groups),
        samples=_sample_sections(groups, results),
        table=figures_table(timed) if timed else None,
        scores=side_by_side("score", groups, results),
        details={heading: _details_table(timed, fields) for heading, fields in _DETAILS.items()},
    )


def _title(groups: Sequence[RunGroup], comparison: Comparison | None) -> str:
    if len(groups) == 1:
        return groups[0].label
    return "Comparison" if comparison else "Benchmark"


def _subtitle(run: MeasuredRun) -> str:
    record = run.record
    if record is None:
        return "Read from step lines"
    cpu_name = str(record["machine"].get("cpu")).partition(" (family")[0]
    commit = record.get("commit")
    date = str(record.get("created", ""))[:10]
    parts = [
        model_name(run),
        record["machine"].get("gpu") or cpu_name,
        f"ranks {record['ranks']}, threads {record.get('threads')}",
        f"Paddle {record['versions'].get('paddle')}",
        f"commit {commit[:9]}" if commit else "",
        date,
    ]
    return " · ".join(part for part in parts if part)


def _tiles(group: RunGroup, results: dict[str, Any]) -> list[tuple[str, str]]:
    """The label and value of each large number at the top of a single run's page."""
    scores = [key for key in _TILE_SCORES if isinstance(results.get(key), int | float)]
    tiles = [(_TILE_SCORES[key], format_number(results[key])) for key in scores[:_MAX_SCORE_TILES]]
    figures = figures_of(group.runs)
    for name in _TILE_MEASURES:
        if name in figures:
            tiles.append((MEASURES[name].unit, format_number(figures[name].value)))
    return tiles[:_MAX_TILES]


def _phase_bars(groups: Sequence[RunGroup]) -> list[PhaseBar]:
    shared = shared_phases([run for group in groups for run in group.runs])
    bars = []
    for group in groups:
        run_phases = [run.phase_seconds(shared) for run in group.runs if run.num_measured_steps]
        parts = {}
        for name in run_phases[0]:
            run_means = [phases[name].mean() for phases in run_phases]
            parts[name] = 1000 * float(np.mean(run_means))
        bars.append(PhaseBar(group.label, parts))
    return bars


def _fusion_sections(groups: Sequence[RunGroup]) -> list[tuple[str, Table]]:
    sections = []
    for group in groups:
        for name, fusion in read_fusion_attention(group.folder).items():
            sections.append((_section_title(name, group, groups), fusion_table(fusion)))
    return sections


def _sample_sections(groups: Sequence[RunGroup], results: Sequence[dict[str, Any]]) -> list[tuple[str, BestAndWorst]]:
    sections = []
    for group, group_results in zip(groups, results, strict=True):
        if group.folder is None:
            continue
        for file_name, title in _GENERATED_FILES.items():
            rows = best_and_worst(group.folder / file_name, group_results)
            if rows is not None:
                sections.append((_section_title(title, group, groups), rows))
    return sections


def _section_title(title: str, group: RunGroup, groups: Sequence[RunGroup]) -> str:
    return title if len(groups) == 1 else f"{title}: {group.label}"


def _details_table(groups: Sequence[RunGroup], fields: Sequence[str]) -> Table | None:
    columns = [_flatten_fields(group.runs[0].record or {}, fields) for group in groups]
    return side_by_side("", groups, columns)


def _flatten_fields(record: Mapping[str, object], fields: Sequence[str]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for field in fields:
        value = record.get(field)
        if isinstance(value, dict):
            prefix = f"{field}." if field in _FIELDS_SHOWN_WITH_PREFIX else ""
            flat.update({prefix + name: item for name, item in value.items()})
        elif value is not None:
            flat[field] = value
    return flat
