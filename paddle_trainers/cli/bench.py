"""`paddle-trainers bench`: repeat a job, compare two, gate on counted work, and draw reports."""

import argparse
import shlex
import signal
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paddle_trainers.bench.gate import counts
from paddle_trainers.bench.gate.ab import SIDES, alternate
from paddle_trainers.bench.gate.compare import Rules, compare
from paddle_trainers.bench.gate.verdict import EXIT_STATUS, Comparison
from paddle_trainers.bench.launch import sweep
from paddle_trainers.bench.launch.base_tree import jobs_across_commits
from paddle_trainers.bench.launch.builtin import write_builtin_job
from paddle_trainers.bench.launch.process import Job, new_results_folder, run_job
from paddle_trainers.bench.records.runs import Group, Run, find_runs
from paddle_trainers.bench.reports import exports
from paddle_trainers.bench.reports.results import read_results, write_results
from paddle_trainers.cli.bench_options import parse
from paddle_trainers.console import printable, say
from paddle_trainers.errors import UserError
from paddle_trainers.storage import remove, write_json

_COUNTED_STEPS = "6"


def main(argv: Sequence[str]) -> int:
    options = parse(argv)
    commands = {"run": _run, "ab": _ab, "compare": _compare, "count": _count, "report": _report}
    # A cancelled CI job sends SIGTERM. Treated as Ctrl-C, it stops the running job and removes the worktree.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return commands[options.command](options)
    except (UserError, BrokenPipeError):
        raise
    except Exception:
        traceback.print_exc()
        return 2  # Python's own status, 1, would read as a regression.
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run(options: argparse.Namespace) -> int:
    chosen = sweep.variants(options.settings, options.sweep)
    with _config(options.config) as config:
        output = new_results_folder(options.output, "run")
        groups, failed = sweep.repeat(
            config, chosen, output, runs=options.runs, warmup_steps=options.skip_steps, timeout=options.timeout
        )
    if groups:
        _present(groups, None, output)
    if failed:
        raise UserError("\n".join(f"{printable(label)}: {error}".removeprefix(": ") for label, error in failed.items()))
    return 0


def _ab(options: argparse.Namespace) -> int:
    if not options.base_ref and not (options.base and options.candidate):
        raise UserError("Give both --base and --candidate, or --base-ref REF to run one command on two commits.")
    with ExitStack() as stack:
        candidate = options.candidate or options.base
        if not candidate:
            candidate = shlex.join(sweep.finetune_command(stack.enter_context(_config(None)), {}))
        jobs = {"base": Job(options.base or candidate), "candidate": Job(candidate)}
        if options.base_ref:
            across = jobs_across_commits(options.base_ref, options.base or candidate, candidate)
            jobs["base"], jobs["candidate"], commit = stack.enter_context(across)
            say(f"base: commit {commit[:9]}, in a temporary worktree")
        output = new_results_folder(options.output, "ab")

        def run_side(side: str, number: int) -> Run:
            run = run_job(jobs[side], output / side / f"run-{number:02d}", options.timeout)
            run = run.with_warmup(options.skip_steps)
            say(f"run {number} {side}: {run.rate('rows') or 0:.2f} samples/s")
            return run

        budget = {"max_runs": options.max_runs, "max_seconds": options.max_seconds}
        comparison, runs = alternate(run_side, _rules(options), **budget)
    return _present([Group(side, runs[side]) for side in SIDES], comparison, output)


def _compare(options: argparse.Namespace) -> int:
    base, new = (
        [run.with_warmup(options.skip_steps) for run in find_runs(path)] for path in (options.base, options.new)
    )
    return _present([Group("base", base), Group("candidate", new)], compare(base, new, _rules(options)), options.output)


def _count(options: argparse.Namespace) -> int:
    # Read even when accepting, so that a mistyped path never overwrites some other file.
    first = options.accept and not options.baseline.exists()
    old = None if first else counts.read_baseline(options.baseline)
    defaults = {} if options.config else {"max_steps": _COUNTED_STEPS}
    settings = sweep.variants({**defaults, **options.settings, "count_work": "true"}, {})[""]
    with _config(options.config) as config:
        folder = Path(tempfile.mkdtemp(prefix="paddle-trainers-count-"))
        new = counts.counts_of(run_job(Job(sweep.finetune_command(config, settings, folder)), folder, options.timeout))
    remove(folder)  # only now: the message of a failed job points to its log
    if old is None or options.accept:
        write_json(options.baseline, new)
        say(f"Wrote {printable(str(options.baseline))}. Commit it.")
        if options.output is None:
            return 0
        old = new
    return _present([], counts.compare_counts(old, new, options.tolerance), options.output)


def _report(options: argparse.Namespace) -> int:
    groups, comparison = read_results(options.paths)
    own_folder = options.paths[0] if len(options.paths) == 1 and options.paths[0].is_dir() else None
    _present(groups, comparison, options.output or own_folder or new_results_folder(None, "report"))
    return 0


def _present(groups: Sequence[Group], comparison: Comparison | None, output: Path | None) -> int:
    if text := exports.terminal([group for group in groups if group.runs], comparison):
        say(text)
    if output:
        say(f"report: {printable(str(write_results(output, groups, comparison)))}")
    return EXIT_STATUS[comparison.verdict] if comparison else 0


def _rules(options: argparse.Namespace) -> Rules:
    return Rules(options.tolerance, options.memory_tolerance, options.loss_tolerance, tuple(options.allow))


@contextmanager
def _config(path: Path | None) -> Iterator[Path]:
    """The user's config, checked before any job starts, or the built-in job's."""
    if path:
        from paddle_trainers.cli.config_file import read_config

        read_config(path)
        yield path
    else:
        with tempfile.TemporaryDirectory(prefix="paddle-trainers-job-") as folder:
            yield write_builtin_job(Path(folder))
