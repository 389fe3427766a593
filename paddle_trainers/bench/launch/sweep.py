"""Repeats a fine-tuning job in fresh processes, for every combination of the swept settings."""

import itertools
import json
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from paddle_trainers.bench.gate.comparable import check_steps
from paddle_trainers.bench.launch.process import Job, run_job
from paddle_trainers.bench.records.runs import Group, JobFailed, Run
from paddle_trainers.console import printable, say
from paddle_trainers.errors import UserError

Settings = Mapping[str, str]
PRECISIONS = ("fp32", "bf16", "fp16")
_RESERVED = ("output_dir", "benchmark")


def variants(fixed: Settings, swept: Mapping[str, Sequence[str]]) -> dict[str, Settings]:
    """Every combination, by its label. Besides config keys there are `ranks` and `precision`."""
    if both := sorted(fixed.keys() & swept.keys()):
        raise UserError(f"{both[0]} is both set and swept. Keep one of the two.")
    found: dict[str, Settings] = {}
    for values in itertools.product(*swept.values()):
        chosen = dict(zip(swept, values, strict=True))
        settings = {**fixed, **chosen}
        if reserved := [key for key in _RESERVED if key in settings]:
            raise UserError(f"bench sets {reserved[0]} itself. Remove it; --output chooses where the results go.")
        if not re.fullmatch(r"[1-9]\d{0,3}", settings.get("ranks", "1")):
            raise UserError(f"ranks must be a whole number from 1, not {settings['ranks']!r}.")
        if settings.get("precision", "fp32") not in PRECISIONS:
            raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, not {settings['precision']!r}.")
        found[",".join(f"{key}={value}" for key, value in chosen.items())] = settings
    return found


def finetune_command(config: Path, settings: Settings, folder: Path | None = None) -> list[str]:
    """The command for one run with `benchmark=true`, which turns evaluation and saving off."""
    flags = {**settings, "benchmark": "true", **({"output_dir": str(folder)} if folder else {})}
    ranks = int(flags.pop("ranks", "1"))
    if precision := flags.pop("precision", None):
        flags |= {name: json.dumps(name == precision) for name in PRECISIONS[1:]}
    command = [sys.executable, "-m", "paddle_trainers", "finetune", str(config)]
    command += [item for key, value in flags.items() for item in (f"--{key}", value)]
    if ranks == 1:
        return command
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--host", "127.0.0.1", "--master", f"127.0.0.1:{port}", "--nproc_per_node", str(ranks)]
    launch += ["--log_dir", str(folder / "ranks")] if folder else []
    return [sys.executable, "-m", "paddle.distributed.launch", *launch, *command]


def repeat(
    config: Path,
    chosen: Mapping[str, Settings],
    output: Path,
    *,
    runs: int,
    warmup_steps: int | None,
    timeout: float | None,
) -> tuple[list[Group], dict[str, JobFailed]]:
    """The runs of each variant, and the variants that failed, such as a batch too large for the device.

    Variants take turns, so that a machine that drifts treats them alike.
    """
    done: dict[str, list[Run]] = {label: [] for label in chosen}
    failed: dict[str, JobFailed] = {}
    for number in range(1, runs + 1):
        for place, (label, settings) in enumerate(chosen.items(), 1):
            if label in failed:
                continue
            folder = output / (_folder_name(place, label) if label else "") / f"run-{number:02d}"
            try:
                run = run_job(Job(finetune_command(config, settings, folder)), folder, timeout).with_warmup(
                    warmup_steps
                )
            except JobFailed as error:
                failed[label] = error
                continue
            check_steps(run)
            done[label].append(run)
            say(printable(f"run {number} of {runs} {label}".strip()) + f": {run.rate('rows'):.2f} samples/s")
    return [Group(label or output.resolve().name, done[label]) for label in chosen if done[label]], failed


def _folder_name(place: int, label: str) -> str:
    return f"{place:02d}_{quote(label, safe='=,', errors='replace')[:200]}"


def label_of_folder(name: str) -> str:
    """The variant that a folder of `repeat` holds; any other folder's own name."""
    variant = re.fullmatch(r"\d\d+_(.+=.*)", name)
    return unquote(variant[1]) if variant else name
