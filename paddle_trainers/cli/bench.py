"""`paddle-trainers bench`: repeat a job, compare two, gate on counted work, and draw reports."""

import argparse
import signal
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from paddle_trainers.api.settings.config_file import read_config
from paddle_trainers.bench.gate.ab import SIDES
from paddle_trainers.bench.gate.compare import Rules, compare
from paddle_trainers.bench.gate.counts import baseline_of, compare_counts, read_baseline, require_counts
from paddle_trainers.bench.gate.job_name import job_name
from paddle_trainers.bench.gate.verdict import EXIT_STATUS, Comparison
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
from paddle_trainers.bench.reports.summaries import terminal_summary
from paddle_trainers.cli import bench_bisect, bench_history
from paddle_trainers.cli.bench_options import parse
from paddle_trainers.console import printable, say
from paddle_trainers.errors import UserError
from paddle_trainers.redaction import redact
from paddle_trainers.storage import remove, write_json

_COUNTED_BUILTIN_STEPS = 6


def main(argv: Sequence[str]) -> int:
    options = parse(argv)
    commands = {"run": _run, "ab": _ab, "compare": _compare, "count": _count, "report": _report}
    commands |= {"record": bench_history.record, "history": bench_history.history, "bisect": bench_bisect.main}
    # A cancelled CI job or a closed terminal is treated as Ctrl-C, which stops the jobs and removes the worktree.
    endings = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, signal.default_int_handler) for number in endings}
    try:
        return commands[options.command](options)
    except (UserError, BrokenPipeError):
        raise
    except Exception:
        traceback.print_exc()
        return 2  # Python's own status, 1, would read as a regression.
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _run(options: argparse.Namespace) -> int:
    variants = sweep_variants(options.settings, options.sweep)
    with _job_config(options.config) as config:
        output = new_results_folder(options.output, "run")
        groups, failed = run_sweep(
            config,
            variants,
            output,
            num_runs=options.runs,
            warmup_steps=options.skip_steps,
            timeout=options.timeout,
            lockstep=not options.in_turns,
        )
    if groups:
        _present(groups, None, output)
    if failed:
        messages = [f"{printable(label)}: {error}" if label else str(error) for label, error in failed.items()]
        raise UserError("\n".join(messages))
    return 0


def _ab(options: argparse.Namespace) -> int:
    with _ab_jobs(options.base, options.candidate, options.base_ref) as jobs:
        output = new_results_folder(options.output, "ab")
        comparison, runs = compare_jobs(jobs, output, _rules(options), options.budget)
    if options.base and options.candidate and options.base != options.candidate:
        comparison = replace(comparison, notes=[f"The base ran: {redact(options.base)}", *comparison.notes])
    _present([RunGroup(side, runs[side]) for side in SIDES], comparison, output)
    return EXIT_STATUS[comparison.verdict]


def _compare(options: argparse.Namespace) -> int:
    base = [run.with_warmup(options.skip_steps) for run in find_runs(options.base)]
    candidate = [run.with_warmup(options.skip_steps) for run in find_runs(options.new)]
    comparison = compare(base, candidate, _rules(options))
    _present([RunGroup("base", base), RunGroup("candidate", candidate)], comparison, options.output)
    return EXIT_STATUS[comparison.verdict]


def _count(options: argparse.Namespace) -> int:
    baseline = None
    # Read even when accepting, so that a mistyped path never overwrites some other file.
    if options.baseline.exists() or not options.accept:
        baseline = read_baseline(options.baseline)
    run = _count_work(options)
    counted = baseline_of(run)

    if baseline is None or options.accept:
        write_json(options.baseline, counted)
        say(f"Wrote {printable(str(options.baseline))}. Commit it.")
        if options.output is None:
            return 0
        baseline = counted
    comparison = replace(compare_counts(baseline, counted, options.tolerance), job=job_name(run, options.job_command))
    _present([], comparison, options.output)
    return EXIT_STATUS[comparison.verdict]


def _report(options: argparse.Namespace) -> int:
    groups, comparison = read_results(options.paths)
    if options.output:
        output = options.output
    elif len(options.paths) == 1 and options.paths[0].is_dir():
        output = options.paths[0]
    else:
        output = new_results_folder(None, "report")
    _present(groups, comparison, output)
    return 0


def _present(groups: Sequence[RunGroup], comparison: Comparison | None, output: Path | None) -> None:
    summary = terminal_summary([group for group in groups if group.runs], comparison)
    if summary:
        say(summary)
    if output:
        report = write_results(output, groups, comparison)
        say(f"report: {printable(str(report))}")


def _rules(options: argparse.Namespace) -> Rules:
    return Rules(options.tolerance, options.memory_tolerance, options.loss_tolerance, tuple(options.allow))


def _count_work(options: argparse.Namespace) -> MeasuredRun:
    if options.job_command and (options.config or options.settings):
        raise UserError("--command is the whole job. Put its config and its settings inside that command.")
    defaults = {} if options.config else {"max_steps": str(_COUNTED_BUILTIN_STEPS)}
    settings = {**defaults, **options.settings, "count_work": "true"}
    check_settings(settings)
    with _job_config(options.config) as config:
        folder = Path(tempfile.mkdtemp(prefix="paddle-trainers-count-"))
        command = options.job_command or finetune_command(config, settings, folder)
        job = JobCommand(command, environment={COUNT_VARIABLE: "1"})
        run = run_job(job.with_scratch(folder), folder, options.timeout)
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
