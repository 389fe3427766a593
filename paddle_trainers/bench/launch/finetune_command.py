"""The command line of one benchmarked fine-tuning run."""

import re
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from paddle_trainers.bench.launch import start_ranks
from paddle_trainers.bench.launch.process import RANK_LOGS
from paddle_trainers.errors import UserError

PRECISIONS = ("fp32", "bf16", "fp16")
_RESERVED_KEYS = ("output_dir", "benchmark")


def check_settings(settings: Mapping[str, str]) -> None:
    """Besides config keys, which the job checks itself, there are `ranks` and `precision`."""
    for key in _RESERVED_KEYS:
        if key in settings:
            raise UserError(f"bench sets {key} itself. Remove it; --output chooses where the results go.")
    if not re.fullmatch(r"[1-9]\d{0,3}", settings.get("ranks", "1")):
        raise UserError(f"ranks must be a whole number from 1, not {settings['ranks']!r}.")
    if settings.get("precision", "fp32") not in PRECISIONS:
        raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, not {settings['precision']!r}.")


def finetune_command(config: Path, settings: Mapping[str, str], output_dir: Path | None = None) -> list[str]:
    """The command for one run with `benchmark=true`, which turns evaluation and saving off."""
    flags = {**settings, "benchmark": "true"}
    if output_dir:
        flags["output_dir"] = str(output_dir)
    ranks = int(flags.pop("ranks", "1"))
    precision = flags.pop("precision", None)
    if precision:
        flags["bf16"] = "true" if precision == "bf16" else "false"
        flags["fp16"] = "true" if precision == "fp16" else "false"

    command = [sys.executable, "-m", "paddle_trainers", "finetune", str(config)]
    for key, value in flags.items():
        command += [f"--{key}", value]
    if ranks == 1:
        return command
    return _launcher_command(ranks, output_dir) + command


def _launcher_command(ranks: int, output_dir: Path | None) -> list[str]:
    command = [sys.executable, "-m", start_ranks.__name__]
    command += ["--host", "127.0.0.1", "--master", f"127.0.0.1:{_free_port()}", "--nproc_per_node", str(ranks)]
    if output_dir:
        command += ["--log_dir", str(output_dir / RANK_LOGS)]
    return command


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
