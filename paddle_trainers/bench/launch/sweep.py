"""Repeats a fine-tuning job in fresh processes, for every combination of the swept settings."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from paddle_trainers.bench.gate.comparable import check_enough_steps
from paddle_trainers.bench.launch.finetune_command import check_settings, finetune_command
from paddle_trainers.bench.launch.lockstep import PlannedRun
from paddle_trainers.bench.launch.process import JobCommand
from paddle_trainers.bench.launch.rounds import Rounds
from paddle_trainers.bench.launch.watchdog import start_watchdog
from paddle_trainers.bench.records.folders import run_folder_name, variant_folder_name
from paddle_trainers.bench.records.logs import JobFailed
from paddle_trainers.bench.records.runs import MeasuredRun, RunGroup
from paddle_trainers.console import notice, printable, say
from paddle_trainers.errors import UserError


def sweep_variants(fixed: Mapping[str, str], swept: Mapping[str, Sequence[str]]) -> dict[str, dict[str, str]]:
    """The settings of every combination, by its label. With nothing swept there is one, whose label is empty."""
    set_and_swept = fixed.keys() & swept.keys()
    if set_and_swept:
        raise UserError(f"{min(set_and_swept)} is both set and swept. Keep one of the two.")
    variants = {}
    for values in itertools.product(*swept.values()):
        chosen = dict(zip(swept, values, strict=True))
        settings = {**fixed, **chosen}
        check_settings(settings)
        label = ",".join(f"{key}={value}" for key, value in chosen.items())
        variants[label] = settings
    return variants


def run_sweep(
    config: Path,
    variants: Mapping[str, Mapping[str, str]],
    output: Path,
    *,
    num_runs: int,
    warmup_steps: int | None,
    timeout: float | None,
    lockstep: bool,
) -> tuple[list[RunGroup], dict[str, JobFailed]]:
    """The runs of each variant, and the variants that failed, such as a batch too large for the device."""
    folders = {label: output / variant_folder_name(number, label) for number, label in enumerate(variants, 1)}
    folders[""] = output
    finished: dict[str, list[MeasuredRun]] = {label: [] for label in variants}
    # A variant can be paused only at a step line, and what reads the results later must know the warm-up.
    defaults = {"logging_steps": "1"} if lockstep and len(variants) > 1 else {}
    warmup = {} if warmup_steps is None else {"benchmark_warmup_steps": str(warmup_steps)}
    for key, value in warmup.items():
        if any(settings.get(key, value) != value for settings in variants.values()):
            notice(f"{key} has no effect, since --skip-steps sets it to {value}")

    def plan(label: str, number: int) -> PlannedRun:
        folder = folders[label] / run_folder_name(number)
        settings = {**defaults, **variants[label], **warmup}
        return PlannedRun(JobCommand(finetune_command(config, settings, folder)), folder)

    with start_watchdog() as watchdog:
        rounds = Rounds(watchdog, timeout, lockstep=lockstep, warmup_steps=warmup_steps, is_sweep=True)
        for number in range(1, num_runs + 1):
            planned = {label: plan(label, number) for label in variants if label not in rounds.failed}
            if not planned:
                break
            for label, run in rounds.run(planned).items():
                try:
                    check_enough_steps(run)
                except UserError as error:
                    rounds.failed[label] = JobFailed(str(error))
                    continue
                finished[label].append(run)
                title = f"run {number} of {num_runs} {label}".strip()
                say(f"{printable(title)}: {run.rate('rows'):.2f} samples/s")

    groups = [RunGroup(label or output.resolve().name, runs) for label, runs in finished.items() if runs]
    return groups, rounds.failed
