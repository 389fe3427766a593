"""Runs a base and a candidate until the gate has a verdict."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from paddle_trainers.bench.gate.ab import MAX_RUNS, SIDES, sample_pairs
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.gate.job_name import BUILTIN_JOB, job_name
from paddle_trainers.bench.gate.verdict import Comparison
from paddle_trainers.bench.git import commit_of, has_edits
from paddle_trainers.bench.launch.lockstep import PlannedRun
from paddle_trainers.bench.launch.process import JobCommand
from paddle_trainers.bench.launch.rounds import Rounds
from paddle_trainers.bench.launch.watchdog import start_watchdog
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
    lockstep: bool = True


def compare_jobs(
    jobs: Mapping[str, JobCommand], output: Path, rules: Rules, budget: Budget
) -> tuple[Comparison, dict[str, list[MeasuredRun]]]:
    """`jobs` has a "base" and a "candidate". Their runs are kept under `output`. Raises JobFailed if one fails."""
    folders = {side: job.cwd or Path() for side, job in jobs.items()}
    checked_out = {side: commit_of(folder, "HEAD") for side, folder in folders.items()}
    dirty = {side: has_edits(folder) for side, folder in folders.items()}
    with start_watchdog() as watchdog:
        rounds = Rounds(watchdog, budget.timeout, lockstep=budget.lockstep, warmup_steps=budget.warmup_steps)

        def run_pair(number: int) -> dict[str, MeasuredRun]:
            planned = {side: PlannedRun(jobs[side], output / side / run_folder_name(number)) for side in SIDES}
            pair = rounds.run(planned)
            rates = ", ".join(f"{side} {pair[side].rate('rows') or 0:.2f}" for side in SIDES)
            say(f"pair {number}: {rates} samples/s")
            return pair

        comparison, runs = sample_pairs(run_pair, rules, max_runs=budget.max_runs, max_seconds=budget.max_seconds)

    command = jobs["candidate"].command
    name = job_name(runs["candidate"][0], command if isinstance(command, str) else shlex.join(command))
    commits = {side: comparison.commits[side] or checked_out[side] for side in SIDES}
    evidence = f"{'in lockstep' if rounds.lockstep else 'in turns'}, {comparison.evidence}"
    notes = rounds.notes + comparison.notes
    comparison = replace(comparison, evidence=evidence, notes=notes, commits=commits, dirty=dirty)
    return replace(comparison, job=name, command=None if name == BUILTIN_JOB else name), runs
