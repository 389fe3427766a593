"""Repeat a job, compare two, gate on counted work, and draw reports. Imports no Paddle.

No signal handler is set here, so any thread may call these. A watchdog ends the jobs of a caller that is killed.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from paddle_trainers.api.bench_options import (
    at_least,
    fraction,
    job_settings,
    optional_path,
    path_list,
    read_budget,
    read_option,
    read_optional,
    read_rules,
    refuse_empty,
    seconds,
    swept_settings,
)
from paddle_trainers.api.bench_results import BenchResult, GateResult
from paddle_trainers.api.settings.config_file import read_config
from paddle_trainers.bench.gate.ab import MAX_RUNS, SIDES
from paddle_trainers.bench.gate.compare import Rules, compare
from paddle_trainers.bench.gate.counts import baseline_of, compare_counts, read_baseline, require_counts
from paddle_trainers.bench.gate.job_name import job_name
from paddle_trainers.bench.gate.verdict import Comparison
from paddle_trainers.bench.git import short
from paddle_trainers.bench.launch.ab import compare_jobs
from paddle_trainers.bench.launch.base_tree import check_out_base
from paddle_trainers.bench.launch.builtin import builtin_config, command_or_builtin
from paddle_trainers.bench.launch.finetune_command import check_settings, finetune_command
from paddle_trainers.bench.launch.process import JobCommand, run_job
from paddle_trainers.bench.launch.sweep import run_sweep, sweep_variants
from paddle_trainers.bench.records.folders import find_runs
from paddle_trainers.bench.records.runs import MeasuredRun, RunGroup
from paddle_trainers.bench.records.schema import COUNT_VARIABLE
from paddle_trainers.bench.reports.results import new_results_folder, read_results, write_results
from paddle_trainers.console import own_notices, printable, say
from paddle_trainers.errors import UserError
from paddle_trainers.redaction import redact
from paddle_trainers.storage import remove, write_json

DEFAULT_RUNS = 5
COUNT_TOLERANCE = 0.0
_COUNTED_BUILTIN_STEPS = 6


@own_notices()
def bench_run(
    config: str | os.PathLike[str] | None = None,
    *,
    settings: Mapping[str, object] | None = None,
    sweep: Mapping[str, Sequence[object]] | None = None,
    runs: int = DEFAULT_RUNS,
    output: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    skip_steps: int | None = None,
    in_turns: bool = False,
) -> BenchResult:
    """Repeat a fine-tuning job in fresh processes, and write a report of its speed.

        result = bench_run("job.json", settings={"max_steps": 20}, sweep={"lora": [False, True]})
        result.figures["lora=true"]["tokens_per_second"]

    A variant that fails is named in the result's `failed`, and the others go on. If no run finishes, `UserError` is
    raised.

    Args:
        config: The job's config file. Without one, the job is a small built-in Llama.
        settings: Config keys over the file's, and `ranks`, and `precision` ("fp32", "bf16" or "fp16").
        sweep: Values to try for any of those. Every combination is a variant.
        runs: How many runs of each variant.
        output: An empty or new folder for the results. By default a new one in bench-results/.
        timeout: Fail a run that takes more seconds than this.
        skip_steps: How many warm-up steps are left out. By default the job's `benchmark_warmup_steps`.
        in_turns: Run one whole job after the other, and not a step of each at a time.
    """
    runs = read_option("runs", runs, at_least(1))
    timeout = read_optional("timeout", timeout, seconds)
    skip_steps = read_optional("skip_steps", skip_steps, at_least(0))
    variants = sweep_variants(job_settings(settings), swept_settings(sweep))
    with _job_config(optional_path(config)) as config_file:
        folder = new_results_folder(optional_path(output), "run")
        groups, errors = run_sweep(
            config_file,
            variants,
            folder,
            num_runs=runs,
            warmup_steps=skip_steps,
            timeout=timeout,
            lockstep=not in_turns,
        )
    failed = {label: str(error) for label, error in errors.items()}
    if not groups:
        raise failure_of(failed)
    return BenchResult(groups, None, write_results(folder, groups), failed)


@own_notices()
def bench_ab(
    base: str | None = None,
    candidate: str | None = None,
    *,
    base_ref: str | None = None,
    output: str | os.PathLike[str] | None = None,
    tolerance: float | str = Rules.tolerance,
    memory_tolerance: float | str = Rules.memory_tolerance,
    loss_tolerance: float | str = Rules.loss_tolerance,
    allow: Sequence[str] = (),
    max_runs: int = MAX_RUNS,
    max_seconds: float | None = None,
    timeout: float | None = None,
    skip_steps: int | None = None,
    in_turns: bool = False,
) -> GateResult:
    """Run two shell commands in lockstep until it is clear whether the candidate is a regression.

        result = bench_ab(candidate="python train.py", base_ref="main")
        result.verdict, result.ratio

    A job that fails raises `UserError`. However the call ends, none of the jobs' processes is left. It may be made
    from any thread.

    Args:
        base: A shell command that prints the step line, as our trainers and PaddleNLP's do.
        candidate: The same for the code under test.
        base_ref: Run the base at this commit of the working folder's repository, in a temporary worktree. One
            command then serves both sides, and with none the built-in job does.
        output: An empty or new folder for the results. By default a new one in bench-results/.
        tolerance: The slowdown allowed: a fraction below 1, or a percentage such as "5%". `math.inf` never fails.
        memory_tolerance: The same for the growth of peak memory.
        loss_tolerance: The same for a change of the loss.
        allow: Parts of the workload or the machine that may differ between the sides, such as "threads".
        max_runs: The most runs of each side.
        max_seconds: After the first three pairs of runs, start none that would end later than this.
        timeout: Fail a run that takes more seconds than this.
        skip_steps: How many warm-up steps are left out. By default the job's own number, or 2 lines of a log.
        in_turns: Run one whole job after the other, and not a step of each at a time.
    """
    refuse_empty({"--base": base, "--candidate": candidate, "--base-ref": base_ref})
    rules = read_rules(tolerance, memory_tolerance, loss_tolerance, allow)
    budget = read_budget(max_runs, max_seconds, timeout, skip_steps, in_turns)
    with _ab_jobs(base, candidate, base_ref) as jobs:
        folder = new_results_folder(optional_path(output), "ab")
        comparison, runs = compare_jobs(jobs, folder, rules, budget)
    if base and candidate and base != candidate:
        comparison = replace(comparison, notes=[f"The base ran: {redact(base)}", *comparison.notes])
    return _gate_result([RunGroup(side, runs[side]) for side in SIDES], comparison, folder)


@own_notices()
def bench_compare(
    base: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    tolerance: float | str = Rules.tolerance,
    memory_tolerance: float | str = Rules.memory_tolerance,
    loss_tolerance: float | str = Rules.loss_tolerance,
    allow: Sequence[str] = (),
    skip_steps: int | None = None,
) -> GateResult:
    """Judge stored results or plain logs, by the rules of `bench_ab`.

    Args:
        base: A benchmark.json, a log, or a folder of them.
        candidate: The same for the code under test.
        output: A folder for the report. By default nothing is written.
        tolerance: The slowdown allowed: a fraction below 1, or a percentage such as "5%". `math.inf` never fails.
        memory_tolerance: The same for the growth of peak memory.
        loss_tolerance: The same for a change of the loss.
        allow: Parts of the workload or the machine that may differ between the sides, such as "threads".
        skip_steps: How many warm-up steps are left out. By default each run's own number, or 2 lines of a log.
    """
    rules = read_rules(tolerance, memory_tolerance, loss_tolerance, allow)
    skip_steps = read_optional("skip_steps", skip_steps, at_least(0))
    base_runs = [run.with_warmup(skip_steps) for run in find_runs(Path(base))]
    candidate_runs = [run.with_warmup(skip_steps) for run in find_runs(Path(candidate))]
    comparison = compare(base_runs, candidate_runs, rules)
    groups = [RunGroup("base", base_runs), RunGroup("candidate", candidate_runs)]
    return _gate_result(groups, comparison, optional_path(output))


@own_notices()
def bench_count(
    config: str | os.PathLike[str] | None = None,
    *,
    baseline: str | os.PathLike[str],
    settings: Mapping[str, object] | None = None,
    command: str | None = None,
    accept: bool = False,
    tolerance: float | str = COUNT_TOLERANCE,
    output: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> GateResult:
    """Run a job once, and judge its counted work against a baseline: operator calls, FLOPs, bytes and padding.

    No clock is involved, so a busy machine gives the same verdict.

    Args:
        config: The job's config file. Without it or a `command`, the job is a small built-in Llama.
        baseline: The file with the committed counts.
        settings: Config keys over the file's, and `ranks`, and `precision` ("fp32", "bf16" or "fp16").
        command: In place of `config` and `settings`, any shell command that trains with our trainers.
        accept: Write this job's counts as the new baseline. The verdict is then "pass".
        tolerance: The growth allowed: a fraction below 1, or a percentage such as "5%".
        output: A folder for the report. By default nothing is written.
        timeout: Fail if the job takes more seconds than this.
    """
    refuse_empty({"--command": command})
    allowed_growth = read_option("tolerance", tolerance, fraction)
    timeout = read_optional("timeout", timeout, seconds)
    baseline_file = Path(baseline)
    # Read even when accepting, so that a mistyped path never overwrites some other file.
    stored = read_baseline(baseline_file) if baseline_file.exists() or not accept else None
    run = _count_work(optional_path(config), job_settings(settings), command, timeout)
    counted = baseline_of(run)
    if stored is None or accept:
        write_json(baseline_file, counted)
        stored = counted
    comparison = replace(compare_counts(stored, counted, allowed_growth), job=job_name(run, command))
    return _gate_result([], comparison, optional_path(output))


@own_notices()
def bench_report(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], *, output: str | os.PathLike[str] | None = None
) -> BenchResult:
    """Draw one or many runs as an HTML page, with a Markdown summary and files for other tools beside it.

    Args:
        paths: A run's folder, the results of another `bench` function, or a log; or a list of them.
        output: The folder to write to. By default `paths` if that is one folder, or else a new one in bench-results/.
    """
    places = path_list("paths", paths)
    groups, comparison = read_results(places)
    if output is not None:
        folder = Path(output)
    elif len(places) == 1 and places[0].is_dir():
        folder = places[0]
    else:
        folder = new_results_folder(None, "report")
    return BenchResult(groups, comparison, write_results(folder, groups, comparison))


def failure_of(failed: Mapping[str, str]) -> UserError:
    """One error for the failed variants of a sweep."""
    return UserError("\n".join(f"{printable(label)}: {error}" if label else error for label, error in failed.items()))


def _gate_result(groups: list[RunGroup], comparison: Comparison, output: Path | None) -> GateResult:
    return GateResult(groups, comparison, write_results(output, groups, comparison) if output else None)


def _count_work(
    config: Path | None, settings: Mapping[str, str], command: str | None, timeout: float | None
) -> MeasuredRun:
    if command and (config or settings):
        raise UserError("--command is the whole job. Put its config and its settings inside that command.")
    defaults = {} if config else {"max_steps": str(_COUNTED_BUILTIN_STEPS)}
    settings = {**defaults, **settings, "count_work": "true"}
    check_settings(settings)
    with _job_config(config) as config_file:
        folder = Path(tempfile.mkdtemp(prefix="paddle-trainers-count-"))
        job = JobCommand(command or finetune_command(config_file, settings, folder), environment={COUNT_VARIABLE: "1"})
        run = run_job(job.with_scratch(folder), folder, timeout)
    require_counts(run)
    remove(folder)  # only now: the message of a failed job points to its log
    return run


@contextmanager
def _ab_jobs(base: str | None, candidate: str | None, base_ref: str | None) -> Iterator[dict[str, JobCommand]]:
    """The job of each side. With `base_ref`, one command serves both, and with none the built-in job does."""
    if not base_ref:
        if not base or not candidate:
            raise UserError("Give both --base and --candidate, or --base-ref REF to run one command on two commits.")
        yield {"base": JobCommand(base), "candidate": JobCommand(candidate)}
        return

    with command_or_builtin(candidate or base) as command, check_out_base(base_ref) as tree:
        say(f"base: commit {short(tree.commit)}, in a temporary worktree")
        yield {"base": tree.base_job(base or command), "candidate": tree.candidate_job(command)}


@contextmanager
def _job_config(path: Path | None) -> Iterator[Path]:
    """The user's config, checked before any job starts, or the built-in job's."""
    if path:
        read_config(path)
        yield path
    else:
        with builtin_config() as config:
            yield config
