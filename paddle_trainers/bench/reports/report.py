"""report.html: one self-contained page, with no script, for one run, many runs or a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from paddle_trainers.bench.formatting import format_number
from paddle_trainers.bench.gate.verdict import Comparison
from paddle_trainers.bench.git import short
from paddle_trainers.bench.records.folders import read_output_dir
from paddle_trainers.bench.records.outputs import read_fusion_attention
from paddle_trainers.bench.records.runs import MeasuredRun, RunGroup, shared_phases
from paddle_trainers.bench.reports.curves import report_charts
from paddle_trainers.bench.reports.figures import MEASURES, SPREAD_LEGEND, figures_of, model_name
from paddle_trainers.bench.reports.interval_plot import interval_plot
from paddle_trainers.bench.reports.opening import opening_sentence
from paddle_trainers.bench.reports.page import TEMPLATE_FOLDER, render_page
from paddle_trainers.bench.reports.samples import BestAndWorst, best_and_worst
from paddle_trainers.bench.reports.scores import final_results, output_folders
from paddle_trainers.bench.reports.summaries import describe_commits
from paddle_trainers.bench.reports.tables import (
    Table,
    changes_table,
    figures_table,
    fusion_table,
    pair_table,
    phase_table,
    scores_table,
    side_by_side,
)
from paddle_trainers.storage import write_text

REPORT_NAME = "report.html"

_TITLE_END = " · paddle-trainers</title>".encode()
_HEAD_BYTES = 4096
# Each split's file of generated rows, and its heading.
_GENERATED_FILES = {"eval": ("generated_output.json", "Evaluation rows"), "test": ("test_output.json", "Test rows")}
_TILE_SCORES = {
    "eval_loss": "eval loss",
    "eval_ppl": "eval perplexity",
    "eval_rougel": "ROUGE-L",
    "eval_bleu4": "BLEU-4",
    "eval_accuracy": "accuracy",
    "eval_rewards/accuracies": "reward accuracy",
    "eval_rewards/margins": "reward margin",
}
_TILE_MEASURES = ("tokens_per_second", "ips", "peak_memory_mb", "matmul_percent", "loss")
_MAX_SCORE_TILES = 4
_MAX_TILES = 8
# The folded tables at the end of the page, and the fields of benchmark.json in each.
_MACHINE_DETAILS = {"Machine and versions": ("machine", "device", "ranks", "threads", "versions", "commit", "dirty")}
_RUN_DETAILS = {
    **_MACHINE_DETAILS,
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


def write_run_report(
    output_dir: Path, *, title: str | None = None, results: Mapping[str, object] | None = None
) -> Path:
    """Write report.html from whichever of a run's result files are in `output_dir`.

    A trainer gives the `results` of its present weights. Rows of a split that they do not score are then left out.
    """
    group = read_output_dir(output_dir)
    path = output_dir / REPORT_NAME
    write_text(path, _render_one(replace(group, label=title or group.label), results))
    return path


def is_report(path: Path) -> bool:
    """Whether we wrote this page."""
    with path.open("rb") as page:
        return _TITLE_END in page.read(_HEAD_BYTES)


def render_report(groups: Sequence[RunGroup], comparison: Comparison | None = None) -> str:
    if len(groups) == 1 and comparison is None:
        return _render_one(groups[0], None)
    return _render_comparison(groups, comparison)


def _render_one(group: RunGroup, results: Mapping[str, object] | None) -> str:
    splits = list(_GENERATED_FILES)
    if results is None:
        results = final_results(group.folder) if group.folder else {}
    else:
        splits = [split for split in splits if any(name.startswith(f"{split}_") for name in results)]
    timed = _timed([group])
    return render_page(
        TEMPLATE_FOLDER / "report.html.jinja",
        alone=True,
        title=group.label,
        subtitle=_subtitle(timed),
        tiles=_tiles(group, results),
        charts=report_charts([group]),
        phases=_phase_bars(timed),
        fusions=_fusion_sections([group]),
        samples=_generated_rows(group.folder, splits, results) if group.folder else [],
        speeds=figures_table(timed) if timed else None,
        speed_remark=_speed_remark(timed),
        scores=side_by_side("score", [group], [results]),
        details={heading: _details_table(timed, fields) for heading, fields in _RUN_DETAILS.items()},
    )


def _render_comparison(groups: Sequence[RunGroup], comparison: Comparison | None) -> str:
    timed = _timed(groups)
    speeds = figures_table(timed) if timed else None
    if len(timed) == 2:
        speeds = pair_table(timed, with_change=comparison is None)  # a verdict has its own ratios, without stalls
    return render_page(
        TEMPLATE_FOLDER / "comparison.html.jinja",
        alone=False,
        title=comparison.headline if comparison else "Comparison",
        sentence=opening_sentence(groups, comparison),
        subtitle=_subtitle(timed, with_commit=not (comparison and comparison.commits)),
        comparison=comparison,
        commits=describe_commits(comparison) if comparison else "",
        interval_plot=interval_plot,
        scores=scores_table(groups),
        speeds=speeds,
        speed_remark=_speed_remark(timed),
        changes=None if comparison else changes_table(groups),  # a verdict's notes list them
        legend=[group.label for group in groups],
        charts=report_charts(groups),
        phases=_phase_bars(timed),
        phase_table=phase_table(comparison) if comparison and comparison.phases else None,
        fusions=_fusion_sections(groups),
        details={heading: _details_table(timed, fields) for heading, fields in _MACHINE_DETAILS.items()},
        samples=_sample_sections(groups),
    )


def _timed(groups: Sequence[RunGroup]) -> list[RunGroup]:
    return [group for group in groups if group.runs and group.runs[0].num_measured_steps]


def _speed_remark(groups: Sequence[RunGroup]) -> str:
    if any(len(group.runs) > 1 for group in groups):
        return f"warm-up left out; {SPREAD_LEGEND}"
    if len(groups) > 1:
        return "one run each, so a small difference may be noise"
    return "warm-up left out"


def _subtitle(groups: Sequence[RunGroup], *, with_commit: bool = True) -> str:
    """What is true of every one of the groups."""
    facts = [_facts(group.runs[0], with_commit) for group in groups]
    shared = [fact for fact in facts[0] if all(fact in others for others in facts)] if facts else []
    return " · ".join(fact for fact in shared if fact)


def _facts(run: MeasuredRun, with_commit: bool) -> list[str]:
    record = run.record
    if record is None:
        return ["Read from step lines"]
    cpu_name = str(record["machine"].get("cpu")).partition(" (family")[0]
    commit = record.get("commit")
    return [
        model_name(run) if record["config"].get("model_name_or_path") else "",
        record["machine"].get("gpu") or cpu_name,
        f"ranks {record['ranks']}, threads {record.get('threads')}",
        f"Paddle {record['versions'].get('paddle')}",
        f"commit {short(commit)}" if commit and with_commit else "",
        str(record.get("created", ""))[:10],
    ]


def _tiles(group: RunGroup, results: Mapping[str, object]) -> list[tuple[str, str]]:
    """The label and value of each large number at the top of a single run's page."""
    tiles: list[tuple[str, str]] = []
    for key, label in _TILE_SCORES.items():
        value = results.get(key)
        if isinstance(value, int | float) and len(tiles) < _MAX_SCORE_TILES:
            tiles.append((label, format_number(value)))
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


def _sample_sections(groups: Sequence[RunGroup]) -> list[tuple[str, BestAndWorst]]:
    """Of each group's first run."""
    sections = []
    for group in groups:
        for folder in output_folders(group)[:1]:
            for title, rows in _generated_rows(folder, list(_GENERATED_FILES), final_results(folder)):
                sections.append((_section_title(title, group, groups), rows))
    return sections


def _generated_rows(
    folder: Path, splits: Sequence[str], results: Mapping[str, object]
) -> list[tuple[str, BestAndWorst]]:
    sections = []
    for split in splits:
        file_name, title = _GENERATED_FILES[split]
        rows = best_and_worst(folder / file_name, results)
        if rows is not None:
            sections.append((title, rows))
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
