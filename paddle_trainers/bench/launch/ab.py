"""Runs a base and a candidate until the gate has a verdict."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from paddle_trainers.bench.gate.ab import MAX_RUNS, alternate
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.gate.job_name import job_name
from paddle_trainers.bench.gate.verdict import Comparison
from paddle_trainers.bench.git import run_git
from paddle_trainers.bench.launch.process import JobCommand, run_job
from paddle_trainers.bench.records.folders import run_folder_name
from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.console import say


@dataclass(frozen=True)
class Budget:
    """How to sample. `timeout` is for one run, and `warmup_steps` of None leaves that to the job."""

    max_runs: int = MAX_RUNS
    max_seconds: float | None = None
    timeout: float | None = None
    warmup_steps: int | None = None


def compare_jobs(
    jobs: Mapping[str, JobCommand], output: Path, rules: Rules, budget: Budget
) -> tuple[Comparison, dict[str, list[MeasuredRun]]]:
    """`jobs` has a "base" and a "candidate". Their runs are kept under `output`. Raises JobFailed if one fails."""

    def run_side(side: str, number: int) -> MeasuredRun:
        run = run_job(jobs[side], output / side / run_folder_name(number), budget.timeout)
        run = run.with_warmup(budget.warmup_steps)
        say(f"run {number} {side}: {run.rate('rows') or 0:.2f} samples/s")
        return run

    comparison, runs = alternate(run_side, rules, max_runs=budget.max_runs, max_seconds=budget.max_seconds)
    command = jobs["candidate"].command
    name = job_name(runs["candidate"][0], command if isinstance(command, str) else shlex.join(command))
    commits = {side: comparison.commits[side] or _commit_of(job) for side, job in jobs.items()}
    return replace(comparison, job=name, commits=commits), runs


def _commit_of(job: JobCommand) -> str | None:
    return run_git(job.cwd or Path(), "rev-parse", "HEAD")
