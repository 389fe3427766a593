"""`paddle-trainers bench`: calls each subcommand's function, prints its result, and gives the exit status."""

import signal
import traceback
from collections.abc import Sequence
from typing import Any

from paddle_trainers.api.bench import bench_ab, bench_compare, bench_count, bench_report, bench_run, failure_of
from paddle_trainers.api.bench_bisect import bench_bisect
from paddle_trainers.api.bench_history import bench_history, bench_record
from paddle_trainers.api.bench_results import BenchResult, GateResult
from paddle_trainers.bench.gate.verdict import EXIT_STATUS
from paddle_trainers.cli.bench_bisect import print_bisection
from paddle_trainers.cli.bench_history import print_history, print_recorded
from paddle_trainers.cli.bench_options import parse
from paddle_trainers.cli.options import flag_values
from paddle_trainers.console import printable, say
from paddle_trainers.errors import UserError


def main(argv: Sequence[str]) -> int:
    args = parse(argv)
    keywords = flag_values(args, vars(args))
    subcommand = keywords.pop("subcommand")
    # A cancelled CI job or a closed terminal is treated as Ctrl-C, which stops the jobs and removes the worktree.
    endings = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, signal.default_int_handler) for number in endings}
    try:
        return _call(subcommand, keywords)
    except (UserError, BrokenPipeError):
        raise
    except Exception:
        traceback.print_exc()
        return 2  # Python's own status, 1, would read as a regression.
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _call(subcommand: str, keywords: dict[str, Any]) -> int:
    match subcommand:
        case "run":
            _print_result(bench_run(**keywords))
        case "ab":
            return _print_verdict(bench_ab(**keywords))
        case "compare":
            return _print_verdict(bench_compare(**keywords))
        case "count":
            return _count(keywords)
        case "report":
            _print_result(bench_report(**keywords))
        case "record":
            print_recorded(bench_record(**keywords))
        case "history":
            return print_history(bench_history(**keywords), keywords["history"], keywords["accept"])
        case "bisect":
            return print_bisection(bench_bisect(**keywords))
    return 0


def _count(keywords: dict[str, Any]) -> int:
    result = bench_count(**keywords)
    if keywords["accept"]:
        say(f"Wrote {printable(str(keywords['baseline']))}. Commit it.")
        if result.report is None:
            return 0
    return _print_verdict(result)


def _print_verdict(result: GateResult) -> int:
    """Returns the exit status."""
    _print_result(result)
    return EXIT_STATUS[result.verdict]


def _print_result(result: BenchResult) -> None:
    summary = str(result)
    if summary:
        say(summary)
    if result.report:
        say(f"report: {printable(str(result.report))}")
    if result.failed:
        raise failure_of(result.failed)
