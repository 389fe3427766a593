"""Chooses the charts of a report, and the curves on each."""

from collections.abc import Mapping, Sequence

import numpy as np

from paddle_trainers.bench.records.outputs import Curve, read_logged_curves
from paddle_trainers.bench.records.runs import MeasuredRun, RunGroup
from paddle_trainers.bench.reports.charts import LineChart, Series, line_chart

_TRAINING_CHARTS = {
    "loss": "Loss",
    "ppl": "Perplexity",
    "rewards/margins": "Reward margin",
    "rewards/accuracies": "Reward accuracy",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "fusion_penalty": "Fusion penalty",
}


def report_charts(groups: Sequence[RunGroup]) -> list[LineChart]:
    """Those that have something to show. Each group keeps one colour throughout."""
    logged = [read_logged_curves(group.folder) for group in groups]
    charts = [_training_chart(key, groups, logged) for key in _TRAINING_CHARTS]
    charts.append(_speed_chart(groups))
    charts.append(_memory_chart(groups))
    return [chart for chart in charts if chart is not None]


def _training_chart(key: str, groups: Sequence[RunGroup], logged: Sequence[Mapping[str, Curve]]) -> LineChart | None:
    alone = len(groups) == 1
    series = []
    for colour, (group, curves) in enumerate(zip(groups, logged, strict=True)):
        # The record has every step, but after a resume only the log goes back to the start.
        train = _earliest(_mean_curve(group.runs, key), curves.get(key))
        if train is not None:
            label = "train" if alone else group.label
            series.append(Series(label, colour, train.steps, train.values))

        evaluation = curves.get(f"eval_{key}")
        if evaluation is not None:
            label = "eval" if alone else f"{group.label}, eval"
            eval_colour = 1 if alone else colour
            series.append(Series(label, eval_colour, evaluation.steps, evaluation.values, marked=True))
    return line_chart(_TRAINING_CHARTS[key], series, from_zero=key == "learning_rate")


def _speed_chart(groups: Sequence[RunGroup]) -> LineChart | None:
    if all("real_tokens" in run.columns for group in groups for run in group.runs):
        title = "Tokens per second"
        column = "real_tokens"
    else:
        title = "Samples per second per device"
        column = "rows"

    series = []
    for colour, group in enumerate(groups):
        counts = _mean_curve(group.runs, column)
        seconds = _mean_curve(group.runs, "seconds")
        if counts is None or seconds is None:
            continue
        warmup = group.runs[0].warmup_steps
        rates = counts.values / seconds.values
        series.append(Series(group.label, colour, counts.steps[warmup:], rates[warmup:], seconds.values[warmup:]))
    return line_chart(title, series, from_zero=True)


def _memory_chart(groups: Sequence[RunGroup]) -> LineChart | None:
    series = []
    for colour, group in enumerate(groups):
        memory = _mean_curve(group.runs, "peak_memory_mb")
        if memory is not None:
            series.append(Series(group.label, colour, memory.steps, memory.values))
    return line_chart("Peak memory, MB", series, from_zero=True)


def _earliest(*curves: Curve | None) -> Curve | None:
    """The one that starts first, of those that have a finite value."""
    usable = [curve for curve in curves if curve is not None and np.isfinite(curve.values).any()]
    return min(usable, key=lambda curve: curve.steps[0], default=None)


def _mean_curve(runs: Sequence[MeasuredRun], column: str) -> Curve | None:
    """A column's mean over the runs that have the same steps as the first."""
    if not runs or column not in runs[0].columns:
        return None
    steps = runs[0].columns["step"]
    alike = [run for run in runs if column in run.columns and np.array_equal(run.columns["step"], steps)]
    return Curve(steps, np.mean([run.columns[column] for run in alike], axis=0))
