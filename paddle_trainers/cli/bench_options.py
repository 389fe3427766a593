"""The command line of `paddle-trainers bench`."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from paddle_trainers.bench.gate.ab import MAX_RUNS
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.gate.intervals import MIN_RUNS
from paddle_trainers.errors import UserError

_STATUSES = "exit status: 0 no regression, 1 regression, 2 bad input or a failed job, 3 too noisy to tell"
_SETTINGS = "Any other --key value is a setting of the job: a config key, ranks, or precision (fp32, bf16, fp16)."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="paddle-trainers bench", description="Benchmark reports and the regression gate.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, epilog: str | None, output: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False)
        added.add_argument("--output", type=Path, metavar="DIR", help=f"folder for the results (default: {output})")
        return added

    fresh = "a new one in bench-results/"
    run = command("run", "repeat a job in fresh processes", _SETTINGS, fresh)
    run.add_argument("--runs", type=_at_least(1), default=5, metavar="N", help="runs of each variant (default: 5)")
    run.add_argument("--sweep", action="append", default=[], metavar="KEY=A,B", help="try each value; may be repeated")

    ab = command("ab", "alternate two commands until the verdict is clear", _STATUSES, fresh)
    ab.add_argument("--base", metavar="CMD", help="a shell command that prints the step line")
    ab.add_argument("--candidate", metavar="CMD", help="the same for the code under test")
    ab.add_argument("--base-ref", metavar="REF", help="run the base at this commit; with no CMD, on the built-in job")
    ab.add_argument(
        "--max-runs", type=_at_least(MIN_RUNS), default=MAX_RUNS, metavar="N", help="a side (default: %(default)s)"
    )
    ab.add_argument("--max-seconds", type=_seconds, metavar="S", help="start no pair that would end later than this")

    compare = command("compare", "judge stored results or plain logs", _STATUSES, "write nothing")
    compare.add_argument("base", type=Path, metavar="BASE", help="a benchmark.json, a log, or a folder of them")
    compare.add_argument("new", type=Path, metavar="NEW", help="the same for the candidate")

    count = command("count", "judge a job's counted work against a baseline", _SETTINGS, "write nothing")
    count.add_argument("--baseline", type=Path, required=True, metavar="FILE", help="the committed counts")
    count.add_argument("--accept", action="store_true", help="write this job's counts as the new baseline")
    count.add_argument("--tolerance", type=_fraction, default=0.0, metavar="X", help="growth allowed (default: 0)")

    report = command("report", "draw one or many runs", None, f"PATH if that is one folder, else {fresh}")
    report.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="a run's folder, results, or a log")

    for each in (run, count):
        each.add_argument("config", type=Path, nargs="?", metavar="CONFIG", help="default: a small built-in Llama")
    for each in (run, ab, count):
        each.add_argument("--timeout", type=_seconds, metavar="S", help="fail a run that takes longer")
    for each in (run, ab, compare):
        each.add_argument("--skip-steps", type=_at_least(0), metavar="N", help="warm-up steps left out (default: 2)")
    for each in (ab, compare):
        _add_rules(each)

    settings: dict[str, str] = {}
    if taking_settings := {"run": run, "count": count}.get(argv[0] if argv else ""):
        argv, settings = _split_settings(argv, taking_settings)
    options = parser.parse_args(argv)
    options.settings = settings
    if options.command == "run":
        options.sweep = _sweeps(options.sweep)
    return options


def _add_rules(parser: argparse.ArgumentParser) -> None:
    for flag, default, subject in (
        ("--tolerance", Rules.tolerance, "slowdown"),
        ("--memory-tolerance", Rules.memory_tolerance, "growth of peak memory"),
        ("--loss-tolerance", Rules.loss_tolerance, "change of the loss"),
    ):
        purpose = f"{subject} allowed, as {default} or {default:.0%}% (the default); inf never fails"
        parser.add_argument(flag, type=_fraction, default=default, metavar="X", help=purpose)
    purpose = "compare although this part of the workload or machine differs; may be repeated"
    parser.add_argument("--allow", action="append", default=[], metavar="KEY", help=purpose)


def _split_settings(argv: Sequence[str], parser: argparse.ArgumentParser) -> tuple[list[str], dict[str, str]]:
    """Take out each `--key value` that is not the parser's own. A key with no value means true."""
    rest, own, settings = list(argv), [], {}
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        if not word.startswith("--") or flag in parser._option_string_actions:
            own.append(word)
        else:
            following = bool(rest) and not rest[0].startswith("--")
            settings[flag[2:]] = value if equals else rest.pop(0) if following else "true"
    return own, settings


def _sweeps(texts: Sequence[str]) -> dict[str, list[str]]:
    swept: dict[str, list[str]] = {}
    for text in texts:
        key, _, listed = text.partition("=")
        values = [value.strip() for value in listed.split(",")]
        if not key or not all(values) or key in swept:
            raise UserError(f"Cannot use --sweep {text!r}. Give each key once, with its values: --sweep ranks=1,2.")
        swept[key] = values
    return swept


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _fraction(text: str) -> float:
    value = _number(text.removesuffix("%"))
    if text.endswith("%") and value >= 0:
        return value / 100
    if 0 <= value < 1 or value == math.inf:
        return value
    raise argparse.ArgumentTypeError(f"{text!r} is neither a fraction below 1 (0.05) nor a percentage (5%)")


def _seconds(text: str) -> float:
    if not 0 < (value := _number(text)) < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return value


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least}")
        return int(text)

    return whole_number
