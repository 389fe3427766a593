"""report.html: one self-contained page, with no script, for one run, many runs or a comparison."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.bench.gate.verdict import Comparison
from paddle_trainers.bench.records import outputs
from paddle_trainers.bench.records.record import RECORD_NAME
from paddle_trainers.bench.records.runs import Group, Run, read_record
from paddle_trainers.bench.reports import charts
from paddle_trainers.bench.reports.exports import job_name, phase_table
from paddle_trainers.bench.reports.figures import MEASURES, figures, number, table
from paddle_trainers.bench.reports.interval_plot import interval_plot
from paddle_trainers.bench.reports.page import TEMPLATE_FOLDER, render_page
from paddle_trainers.storage import write_text

REPORT_NAME = "report.html"
_CURVES = {"loss": "Loss", "ppl": "Perplexity", "learning_rate": "Learning rate", "grad_norm": "Gradient norm"}
_CURVES["fusion_penalty"] = "Fusion penalty"
_HEADLINE_SCORES = {
    "eval_loss": "eval loss",
    "eval_ppl": "eval perplexity",
    "eval_rougel": "ROUGE-L",
    "eval_bleu4": "BLEU-4",
    "eval_accuracy": "accuracy",
}
_HEADLINE_FIGURES = ("tokens_per_second", "ips", "peak_memory_mb", "matmul_percent", "loss")


def write_run_report(output_dir: Path) -> Path:
    """Write report.html from whichever of a run's result files are in `output_dir`."""
    write_text(output_dir / REPORT_NAME, render_report([run_group(output_dir)]))
    return output_dir / REPORT_NAME


def run_group(folder: Path) -> Group:
    record = folder / RECORD_NAME
    return Group(folder.resolve().name, [read_record(record)] if record.is_file() else [], folder)


def render_report(groups: Sequence[Group], comparison: Comparison | None = None) -> str:
    timed = [group for group in groups if group.runs and group.runs[0].measured("step").size]
    results = [outputs.final_results(group.folder) for group in groups]
    alone = len(groups) == 1
    return render_page(
        TEMPLATE_FOLDER / "report.html.jinja",
        title=groups[0].label if alone else "Comparison" if comparison else "Benchmark",
        subtitle=_subtitle(timed[-1]) if timed else "",
        comparison=comparison,
        interval_plot=interval_plot,
        phase_table=phase_table(comparison) if comparison and comparison.phases else None,
        tiles=_tiles(groups[0], results[0]) if alone else [],
        table=table(timed) if timed else None,
        alone=alone,
        legend=[] if alone else [group.label for group in groups],
        charts=_charts(groups),
        phases=_phases(timed),
        scores=_side_by_side("score", groups, results),
        fusions=[
            (name if alone else f"{name}: {group.label}", rows)
            for group in groups
            for name, rows in outputs.fusion_tables(group.folder).items()
        ],
        samples=[
            {"title": f"{split} rows" + ("" if alone else f": {group.label}"), **rows}
            for group, result in zip(groups, results, strict=True)
            for name, split in outputs.GENERATED_FILES.items()
            if group.folder and (rows := outputs.best_and_worst(group.folder / name, result))
        ],
        details={
            title: _side_by_side("", timed, [_pick(group.runs[0].record, keys) for group in timed])
            for title, keys in (
                ("Machine and versions", ("machine", "device", "ranks", "threads", "versions", "commit", "dirty")),
                ("Workload", ("workload", "tokens", "warmup_steps", "slowest_rank", "counted_work")),
                ("Settings", ("config",)),
            )
        },
    )


def _subtitle(group: Group) -> str:
    record = group.runs[0].record
    if not record:
        return "Read from step lines"
    machine = record["machine"]
    parts = [
        job_name(Group("", group.runs)),
        machine.get("gpu") or str(machine.get("cpu")).partition(" (family")[0],
        f"ranks {record['ranks']}, threads {record.get('threads')}",
        f"Paddle {record['versions'].get('paddle')}",
        record.get("commit") and f"commit {record['commit'][:9]}",
        str(record.get("created", ""))[:10],
    ]
    return " · ".join(filter(None, parts))


def _tiles(group: Group, results: dict[str, Any]) -> list[tuple[str, str]]:
    known = figures(group.runs)
    scored = [key for key in _HEADLINE_SCORES if isinstance(results.get(key), int | float)]
    scores = [(_HEADLINE_SCORES[key], number(results[key])) for key in scored]
    speeds = [(MEASURES[key][0], number(known[key].value)) for key in _HEADLINE_FIGURES if key in known]
    return (scores[:4] + speeds)[:8]


def _charts(groups: Sequence[Group]) -> list[charts.LineChart]:
    alone = len(groups) == 1
    logged = [outputs.logged_curves(group.folder) for group in groups]
    drawn = []
    for key, title in _CURVES.items():
        series = []
        for colour, (group, curves) in enumerate(zip(groups, logged, strict=True)):
            # The record has every step, but after a resume only the log goes back to the start.
            sources = [_mean_column(group.runs, key), curves.get(key)]
            if found := [curve for curve in sources if curve and np.isfinite(curve[1]).any()]:
                earliest = min(found, key=lambda curve: curve[0][0])
                series.append(charts.Series("train" if alone else group.label, colour, *earliest))
            if evaluated := curves.get(f"eval_{key}"):
                label = "eval" if alone else f"{group.label}, eval"
                series.append(charts.Series(label, 1 if alone else colour, *evaluated, marked=True))
        drawn.append(charts.line_chart(title, series, from_zero=key == "learning_rate"))

    runs = [run for group in groups for run in group.runs]
    count = "real_tokens" if all("real_tokens" in run.columns for run in runs) else "rows"
    speed, memory = [], []
    for colour, group in enumerate(groups):
        counts, seconds = _mean_column(group.runs, count), _mean_column(group.runs, "seconds")
        if counts and seconds:
            after = slice(group.runs[0].warmup_steps, None)
            rates = (counts[1] / seconds[1])[after]
            speed.append(charts.Series(group.label, colour, counts[0][after], rates, seconds[1][after]))
        if peak := _mean_column(group.runs, "peak_memory_mb"):
            memory.append(charts.Series(group.label, colour, *peak))
    unit = "Tokens per second" if count == "real_tokens" else "Samples per second per device"
    drawn += [
        charts.line_chart(unit, speed, from_zero=True),
        charts.line_chart("Peak memory, MB", memory, from_zero=True),
    ]
    return [chart for chart in drawn if chart]


def _mean_column(runs: Sequence[Run], name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Steps, and the column's mean over the runs that have the same steps as the first."""
    if not runs or name not in runs[0].columns:
        return None
    steps = runs[0].columns["step"]
    alike = [run.columns[name] for run in runs if name in run.columns and np.array_equal(run.columns["step"], steps)]
    return steps, np.mean(alike, axis=0)


def _phases(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """A bar per group. The slowest group's is the full width."""
    detailed = all(run.record for group in groups for run in group.runs)
    bars = []
    for group in groups:
        times = [run.phases(detailed=detailed) for run in group.runs if run.measured("step").size]
        means = {name: 1000 * float(np.mean([run[name].mean() for run in times])) for name in times[0]}
        bars.append({"label": group.label, "total": sum(means.values()), "parts": means})
    return bars


def _pick(record: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    picked: dict[str, Any] = {}
    for key in keys:
        if isinstance(value := record.get(key), dict):
            prefix = f"{key}." if key in ("tokens", "counted_work") else ""
            picked |= {prefix + name: item for name, item in value.items()}
        elif value is not None:
            picked[key] = value
    return picked


def _side_by_side(corner: str, groups: Sequence[Group], values: Sequence[dict[str, Any]]) -> list[list[str]] | None:
    def shown(value: Any) -> str:
        if isinstance(value, float):
            return number(value)
        return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:2000]

    keys = dict.fromkeys(key for column in values for key in column)
    rows = [[key, *(shown(column.get(key, "")) for column in values)] for key in keys]
    return [[corner, *(group.label for group in groups)], *rows] if rows else None
