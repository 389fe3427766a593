"""The `paddle-trainers` command. Each subcommand is a module with `main(argv) -> int`."""

import io
import sys
from collections.abc import Callable, Sequence

from paddle_trainers import __version__
from paddle_trainers.console import silence
from paddle_trainers.errors import UserError, is_out_of_memory, nearest
from paddle_trainers.launcher import tidy_after_launcher

COMMANDS = {
    "finetune": "train, evaluate and predict",
    "generate": "write text with a model or a finished run",
    "chat": "talk with a model or a finished run",
    "score": "ROUGE and BLEU of saved predictions",
    "inspect": "show how a data file is read",
    "export": "write a run for transformers, peft, llama.cpp or Ollama",
    "bench": "benchmark reports and the regression gate",
    "federate": "train one encoder across clients with different tasks",
    "doctor": "versions, device, threads, compiler, and which path would run",
}

_MORE_MEMORY = "Free some, or raise the limit if ulimit sets one."
# What else helps, by command.
_LESS_MEMORY = {
    "finetune": (
        "Or lower the batch size or max_length, or set recompute, lora or weight_quantize_algo; --dry_run shows what "
        "takes it. Checkpoints that were saved are whole."
    ),
    "generate": "Or lower --batch_size, --num_beams or --tgt_length, or set --weight_quantize_algo nf4.",
    "chat": "Or lower --tgt_length, or set --weight_quantize_algo nf4.",
    "export": "Merging LoRA takes 4 bytes a weight, and --adapter no more than the run's base took.",
    "federate": "Or lower the batch size or the rows' length.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text must not crash a terminal that cannot show it
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        tidy_after_launcher()
        return _dispatch(words)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has gone
        silence(sys.stdout)
        return 141
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        advice = _LESS_MEMORY.get(words[0], "") if words else ""
        print(f"error: Out of memory. {_MORE_MEMORY} {advice}".rstrip(), file=sys.stderr)
        return 2


def _dispatch(argv: list[str]) -> int:
    if not argv:
        raise UserError(f"Name a command.\n{_usage()}")
    name, *rest = argv
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name == "--version":
        print(__version__)
        return 0
    return _main_of(name)(rest)


def _main_of(name: str) -> Callable[[list[str]], int]:
    """Imports this command alone, so that one that needs no Paddle does not wait for it."""
    match name:
        case "finetune":
            from paddle_trainers.cli import finetune

            return finetune.main
        case "generate":
            from paddle_trainers.cli import generate

            return generate.main
        case "chat":
            from paddle_trainers.cli import chat

            return chat.main
        case "score":
            from paddle_trainers.cli import score

            return score.main
        case "inspect":
            from paddle_trainers.cli import inspect

            return inspect.main
        case "export":
            from paddle_trainers.cli import export

            return export.main
        case "bench":
            from paddle_trainers.cli import bench

            return bench.main
        case "federate":
            from paddle_trainers.cli import federate

            return federate.main
        case "doctor":
            from paddle_trainers.cli import doctor

            return doctor.main
    raise UserError(f"There is no command {name!r}.{nearest(name, COMMANDS)}\n{_usage()}")


def _usage() -> str:
    lines = "\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
    return f"usage: paddle-trainers COMMAND [--help] ...\n\n{lines}"
