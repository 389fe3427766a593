"""`paddle-trainers bench bisect`: its flags, and what it prints."""

import argparse
from collections.abc import Callable

from paddle_trainers.api.bench_bisect import DEFAULT_MEASURE, MEASURES, BisectResult
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.gate.verdict import EXIT_STATUS, PASS, UNCLEAR
from paddle_trainers.console import printable, say

STATUSES = "exit status: 0 found, 1 BAD is no regression, 2 bad input or a failed job, 3 too noisy, or several suspects"


def add_options(parser: argparse.ArgumentParser, fraction: Callable[[str], str]) -> None:
    parser.add_argument("good", metavar="GOOD", help="a commit that was fast")
    parser.add_argument("bad", metavar="BAD", help="a later one that is slow")
    purpose = "a shell command that prints the step line, run at each commit (default: the built-in job)"
    parser.add_argument("--candidate", metavar="CMD", help=purpose)
    parser.add_argument("--measure", choices=MEASURES, help=f"what got worse (default: {DEFAULT_MEASURE})")
    purpose = f"growth over GOOD that is still good, as {Rules.tolerance} or {Rules.tolerance:.0%}% (the default)"
    parser.add_argument("--tolerance", type=fraction, metavar="X", help=purpose)
    purpose = "compare although this part of the workload differs; may be repeated"
    parser.add_argument("--allow", action="append", metavar="KEY", help=purpose)


def print_bisection(result: BisectResult) -> int:
    """Returns the exit status."""
    say(f"\n{result}\nresults: {printable(str(result.output))}")
    if result.first_bad:
        return 0
    return 1 if result.verdict == PASS else EXIT_STATUS[UNCLEAR]
