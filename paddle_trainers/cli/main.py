"""The `paddle-trainers` command. Each subcommand is a module with `main(argv) -> int`, imported only when run."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from paddle_trainers import __version__
from paddle_trainers.errors import UserError, nearest

COMMANDS = {
    "finetune": "train, evaluate and predict",
    "generate": "write text with a model or a finished run",
    "score": "ROUGE and BLEU of saved predictions",
    "inspect": "show how a data file is read",
    "export": "write a run as a folder that transformers or peft loads",
    "bench": "benchmark reports and the regression gate",
    "federate": "train one encoder across clients with different tasks",
    "doctor": "versions, device, threads, compiler, and which path would run",
}


def _usage() -> str:
    lines = "\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
    return f"usage: paddle-trainers COMMAND [--help] ...\n\n{lines}"


def _dispatch(argv: list[str]) -> int:
    if not argv:
        raise UserError(f"Name a command.\n{_usage()}")
    if argv[0] in ("-h", "--help", "--version"):
        print(__version__ if argv[0] == "--version" else _usage())
        return 0
    if argv[0] not in COMMANDS:
        raise UserError(f"There is no command {argv[0]!r}.{nearest(argv[0], COMMANDS)}\n{_usage()}")
    return import_module(f"paddle_trainers.cli.{argv[0]}").main(argv[1:])


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text must not crash a terminal that cannot show it
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Keep Python from complaining as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
