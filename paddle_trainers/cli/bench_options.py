"""The command line of `paddle-trainers bench`.

Each option is stored under the name of its function's parameter, and one that is not given keeps that default.
"""

import argparse
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NoReturn

from paddle_trainers.api.bench import COUNT_TOLERANCE, DEFAULT_RUNS
from paddle_trainers.api.bench_options import at_least, fraction, seconds
from paddle_trainers.bench.gate.ab import MAX_RUNS
from paddle_trainers.bench.gate.compare import Rules
from paddle_trainers.bench.gate.intervals import MIN_RUNS
from paddle_trainers.cli import bench_bisect, bench_history, options
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.errors import UserError

_STATUSES = "exit status: 0 no regression, 1 regression, 2 bad input or a failed job, 3 too noisy to tell"
_SETTINGS = "Any other --key value is a setting of the job: a config key, ranks, or precision (fp32, bf16, fp16)."
_NEW_FOLDER = "a new one in bench-results/"


class _BenchParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The `subcommand`, and the arguments of its function. `settings` has those of the job, as text."""
    parser = _BenchParser(prog="paddle-trainers bench", description="Benchmark reports and the regression gate.")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False)

    run = _add_run(command("run", "repeat a job in fresh processes", _SETTINGS))
    _add_ab(command("ab", "run two commands in lockstep until the verdict is clear", _STATUSES))
    _add_compare(command("compare", "judge stored results or plain logs", _STATUSES))
    count = _add_count(command("count", "judge a job's counted work against a baseline", _SETTINGS))
    _add_report(command("report", "draw one or many runs"))
    bench_history.add_record_options(command("record", "add results to a history file"))
    bench_history.add_history_options(
        command("history", "find drift in a history", bench_history.STATUSES), _checked(fraction)
    )
    _add_bisect(command("bisect", "find the first slow commit", bench_bisect.STATUSES))

    actions_of_job_commands = {"run": run, "count": count}
    settings = None
    if argv and argv[0] in actions_of_job_commands:
        own_flags = [flag for action in actions_of_job_commands[argv[0]] for flag in action.option_strings]
        argv, settings = _split_settings(argv, ["--help", *own_flags])
    args = parser.parse_args(argv)
    args.settings = settings
    if args.subcommand == "run":
        args.sweep = _sweeps(args.sweep or [])
    return args


def _add_run(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return [
        _add_config(parser),
        _add_output(parser, _NEW_FOLDER),
        parser.add_argument(
            "--runs", type=_checked(at_least(1)), metavar="N", help=f"runs of each variant (default: {DEFAULT_RUNS})"
        ),
        parser.add_argument("--sweep", action="append", metavar="KEY=A,B", help="try each value; may be repeated"),
        _add_timeout(parser),
        _add_skip_steps(parser),
        _add_in_turns(parser),
    ]


def _add_ab(parser: argparse.ArgumentParser) -> None:
    _add_output(parser, _NEW_FOLDER)
    parser.add_argument("--base", metavar="CMD", help="a shell command that prints the step line")
    parser.add_argument("--candidate", metavar="CMD", help="the same for the code under test")
    parser.add_argument(
        "--base-ref", metavar="REF", help="run the base at this commit; with no CMD, on the built-in job"
    )
    _add_budget(parser)
    _add_rules(parser)


def _add_bisect(parser: argparse.ArgumentParser) -> None:
    bench_bisect.add_options(parser, _checked(fraction))
    _add_output(parser, _NEW_FOLDER)
    _add_budget(parser)


def _add_budget(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-runs", type=_checked(at_least(MIN_RUNS)), metavar="N", help=f"a side (default: {MAX_RUNS})"
    )
    parser.add_argument(
        "--max-seconds", type=_checked(seconds), metavar="S", help="start no pair that would end later than this"
    )
    _add_timeout(parser)
    _add_skip_steps(parser)
    _add_in_turns(parser)


def _add_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path, metavar="BASE", help="a benchmark.json, a log, or a folder of them")
    parser.add_argument("candidate", type=Path, metavar="NEW", help="the same for the candidate")
    _add_output(parser, "write nothing")
    _add_skip_steps(parser)
    _add_rules(parser)


def _add_count(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return [
        _add_config(parser),
        _add_output(parser, "write nothing"),
        parser.add_argument("--command", metavar="CMD", help="in place of CONFIG: any command with our trainers"),
        parser.add_argument("--baseline", type=Path, required=True, metavar="FILE", help="the committed counts"),
        parser.add_argument("--accept", action="store_true", help="write this job's counts as the new baseline"),
        parser.add_argument(
            "--tolerance", type=_checked(fraction), metavar="X", help=f"growth allowed (default: {COUNT_TOLERANCE:g})"
        ),
        _add_timeout(parser),
    ]


def _add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="a run's folder, results, or a log")
    _add_output(parser, f"PATH if that is one folder, else {_NEW_FOLDER}")


def _add_config(parser: argparse.ArgumentParser) -> argparse.Action:
    return parser.add_argument("config", type=Path, nargs="?", metavar="CONFIG", help="default: a small built-in Llama")


def _add_output(parser: argparse.ArgumentParser, default: str) -> argparse.Action:
    return parser.add_argument(
        "--output", type=Path, metavar="DIR", help=f"folder for the results (default: {default})"
    )


def _add_timeout(parser: argparse.ArgumentParser) -> argparse.Action:
    return parser.add_argument("--timeout", type=_checked(seconds), metavar="S", help="fail a run that takes longer")


def _add_skip_steps(parser: argparse.ArgumentParser) -> argparse.Action:
    return parser.add_argument(
        "--skip-steps", type=_checked(at_least(0)), metavar="N", help="warm-up steps left out (default: 2)"
    )


def _add_in_turns(parser: argparse.ArgumentParser) -> argparse.Action:
    return parser.add_argument("--in-turns", action="store_true", help="one whole run after the other, not in lockstep")


def _add_rules(parser: argparse.ArgumentParser) -> None:
    for flag, default, subject in (
        ("--tolerance", Rules.tolerance, "slowdown"),
        ("--memory-tolerance", Rules.memory_tolerance, "growth of peak memory"),
        ("--loss-tolerance", Rules.loss_tolerance, "change of the loss"),
    ):
        purpose = f"{subject} allowed, as {default} or {default:.0%}% (the default); inf never fails"
        parser.add_argument(flag, type=_checked(fraction), metavar="X", help=purpose)
    purpose = "compare although this part of the workload or machine differs; may be repeated"
    parser.add_argument("--allow", action="append", metavar="KEY", help=purpose)


def _split_settings(argv: Sequence[str], own_flags: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out each `--key value` that is not the subcommand's own. A key with no value means true.

    The values stay text: the job is `finetune`, which converts and checks them.
    """
    rest = options.join_pairs(argv, options.flags_of_pairs(FinetuneSettings))
    own_words = []
    settings = {}
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        if not word.startswith("--") or flag in own_flags:
            own_words.append(word)
            continue
        if not equals:
            has_value = bool(rest) and not rest[0].startswith("--")
            value = rest.pop(0) if has_value else "true"
        settings[flag.removeprefix("--")] = value
    return own_words, settings


def _sweeps(texts: Sequence[str]) -> dict[str, list[str]]:
    swept: dict[str, list[str]] = {}
    for text in texts:
        key, _, listed = text.partition("=")
        values = [value.strip() for value in listed.split(",")]
        if not key or not all(values) or key in swept:
            raise UserError(f"Cannot use --sweep {text!r}. Give each key once, with its values: --sweep ranks=1,2.")
        swept[key] = values
    return swept


def _checked(read: Callable[[str], object]) -> Callable[[str], str]:
    """For argparse's `type=`, so that a refusal names the flag. The function is given the text, and reads it."""

    def check(text: str) -> str:
        try:
            read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return check
