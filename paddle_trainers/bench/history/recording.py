"""Turns the output of `bench ab`, `compare` or `run`, or a run's folder, into results for a history."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from paddle_trainers.bench.gate.comparable import MACHINE_KEYS, check_timed
from paddle_trainers.bench.gate.intervals import estimate_mean
from paddle_trainers.bench.gate.job_name import job_name
from paddle_trainers.bench.gate.verdict import Comparison, Finding
from paddle_trainers.bench.history.entries import FIGURE_OF, Figure, Result, Side
from paddle_trainers.bench.records.folders import find_groups
from paddle_trainers.bench.records.runs import MeasuredRun, RunGroup
from paddle_trainers.bench.reports.comparison_file import COMPARISON_NAME, read_comparison
from paddle_trainers.bench.reports.figures import MEASURES
from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError

_FIGURES = ("step_ms", "ips", "tokens_per_second", "peak_memory_mb")


@dataclass(frozen=True)
class Overrides:
    """What the user says of a result, in place of what the result says."""

    job: str | None = None
    commit: str | None = None
    base_commit: str | None = None


def read_results(path: Path, overrides: Overrides) -> list[Result]:
    """One result for each comparison under `path` or, if it holds none, for each job."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Name the output of bench ab, compare or run, or a run's folder.")
    comparisons = [path] if path.name == COMPARISON_NAME else sorted(path.rglob(COMPARISON_NAME))
    if comparisons:
        if path.is_dir() and not (path / COMPARISON_NAME).exists():
            _notice_other_folders(path, comparisons)
        return [_comparison_result(file.parent, overrides) for file in comparisons]

    if (path / "base").is_dir() and (path / "candidate").is_dir():
        raise UserError(f"{path} holds a comparison that did not finish: it has no {COMPARISON_NAME}. Run it again.")
    if overrides.base_commit:
        raise UserError(f"--base-commit is for comparisons, and {path} holds only runs. Remove it.")
    return [_runs_result(path, group, overrides) for group in find_groups([path])]


def _notice_other_folders(path: Path, comparisons: Sequence[Path]) -> None:
    used = {path / file.relative_to(path).parts[0] for file in comparisons}
    for folder in sorted(set(path.iterdir()) - used):
        if folder.is_dir():
            notice(f"{printable(str(folder))} is left out: it holds no comparison. To record its runs, name it.")


def _comparison_result(folder: Path, overrides: Overrides) -> Result:
    groups, comparison = read_comparison(folder)
    if len(groups) != 2:
        raise UserError(f"{folder} holds counted work, which has a baseline of its own. Record timed runs instead.")
    base, candidate = (group.runs for group in groups)
    job = overrides.job or comparison.job or job_name(candidate[0])
    commits = comparison.commits
    dirty = comparison.dirty
    base_side = _side(base, overrides.base_commit, commits.get("base"), dirty.get("base", False))
    candidate_side = _side(candidate, overrides.commit, commits.get("candidate"), dirty.get("candidate", False))
    return Result(
        id=_digest(job, base_side.commit, candidate_side.commit, _step_times(base), _step_times(candidate)),
        time=_finished(candidate),
        job=job,
        workload=_workload(candidate[0]),
        machine=_machine(candidate[0]),
        setup=_setup(candidate[0]),
        candidate=candidate_side,
        base=base_side,
        ratios=_ratios(comparison),
        verdict=comparison.verdict,
        command=comparison.command,
    )


def _runs_result(path: Path, group: RunGroup, overrides: Overrides) -> Result:
    runs = group.runs
    if not runs:
        raise UserError(f"{path} has no benchmark.json. Name the folder of a run that trained.")
    for run in runs:
        check_timed(run)
    if len({(_setup(run), run.commit) for run in runs}) > 1:
        raise UserError(f"{path} mixes runs of different workloads, machines or commits. Name each run's folder.")

    job = overrides.job or job_name(runs[0])
    is_sweep_variant = "=" in group.label and group.label != path.resolve().name
    if is_sweep_variant:
        job = f"{job}, {group.label}"
    side = _side(runs, overrides.commit)
    return Result(
        id=_digest(job, side.commit, _step_times(runs)),
        time=_finished(runs),
        job=job,
        workload=_workload(runs[0]),
        machine=_machine(runs[0]),
        setup=_setup(runs[0]),
        candidate=side,
    )


def _side(
    runs: Sequence[MeasuredRun], given_commit: str | None, stored_commit: str | None = None, dirty: bool = False
) -> Side:
    """A commit that the user gives is taken to be exactly what ran."""
    figures = {}
    for name in _FIGURES:
        values = [MEASURES[name].of_run(run) for run in runs]
        if all(values):
            mean = estimate_mean(np.log(np.array(values, dtype=float)))
            figures[name] = _figure(np.exp(mean.value), mean.standard_error)
    if given_commit:
        return Side(commit=given_commit, runs=len(runs), figures=figures)
    dirty = dirty or any(run.record and run.record.get("dirty") for run in runs)
    return Side(commit=stored_commit or runs[0].commit, dirty=dirty, runs=len(runs), figures=figures)


def _ratios(comparison: Comparison) -> dict[str, Figure]:
    return {
        finding.name: _figure(finding.ratio, _standard_error(finding))
        for finding in comparison.findings
        if finding.name in FIGURE_OF and finding.ratio
    }


def _standard_error(finding: Finding) -> float | None:
    """Release 0.1.0 stored only the interval, which is at least four standard errors wide."""
    if finding.standard_error is None and finding.low and finding.high:
        return math.log(finding.high / finding.low) / 4
    return finding.standard_error


def _figure(value: float, standard_error: float | None) -> Figure:
    rounded_error = None if standard_error is None else round(standard_error, 6)
    return Figure(value=float(f"{value:.6g}"), standard_error=rounded_error)


def _step_times(runs: Sequence[MeasuredRun]) -> list[list[float]]:
    return [run.columns["seconds"].tolist() for run in runs]


def _finished(runs: Sequence[MeasuredRun]) -> datetime:
    """When the last run ended. A log does not say, so its file's time stands in."""
    times = []
    for run in runs:
        created = run.record.get("created") if run.record else None
        time = datetime.fromisoformat(created) if created else datetime.fromtimestamp(run.source.stat().st_mtime)
        times.append(time.astimezone(timezone.utc))
    return max(times)


def _workload(run: MeasuredRun) -> str:
    """What tells two jobs of one name apart. It is coarse, so that an edit of the data does not end a series."""
    if run.record is None:
        return f"batch {run.measured('rows').max():.0f}"
    workload = run.record["workload"]
    parts = {
        "batch": workload.get("per_device_train_batch_size"),
        "accumulation": workload.get("gradient_accumulation_steps"),
        "ranks": run.record["ranks"],
        "precision": workload.get("dtype"),
        "device": str(run.record.get("device", "")).partition(":")[0],
    }
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value)


def _machine(run: MeasuredRun) -> str | None:
    if run.record is None:
        return None
    machine = run.record["machine"]
    return f"{machine.get('gpu') or machine.get('cpu')}, {machine.get('cores')} cores"


def _setup(run: MeasuredRun) -> str:
    steps = run.measured("step").tolist()
    if run.record is None:
        return _digest(steps)
    machine = run.record["machine"]
    kind_of_machine = [machine.get(key) for key in MACHINE_KEYS]
    return _digest(steps, run.record["workload"], run.record["ranks"], run.record.get("threads"), kind_of_machine)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
