"""Repeats a fine-tuning job in fresh processes, for every combination of the swept settings."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from paddle_trainers.bench.gate.comparable import check_enough_steps
from paddle_trainers.bench.launch.finetune_command import check_settings, finetune_command
from paddle_trainers.bench.launch.process import JobCommand, run_job
from paddle_trainers.bench.records.folders import run_folder_name, variant_folder_name
from paddle_trainers.bench.records.logs import JobFailed
from paddle_trainers.bench.records.runs import MeasuredRun, RunGroup
from paddle_trainers.console import printable, say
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
) -> tuple[list[RunGroup], dict[str, JobFailed]]:
    """The runs of each variant, and the variants that failed, such as a batch too large for the device.

    Variants take turns, so that a machine that drifts treats them alike.
    """
    finished: dict[str, list[MeasuredRun]] = {label: [] for label in variants}
    failed: dict[str, JobFailed] = {}
    for run_number in range(1, num_runs + 1):
        for variant_number, (label, settings) in enumerate(variants.items(), 1):
            if label in failed:
                continue
            variant_folder = output / variant_folder_name(variant_number, label) if label else output
            folder = variant_folder / run_folder_name(run_number)
            try:
                run = run_job(JobCommand(finetune_command(config, settings, folder)), folder, timeout)
            except JobFailed as error:
                failed[label] = error
                continue
            run = run.with_warmup(warmup_steps)
            check_enough_steps(run)
            finished[label].append(run)
            title = f"run {run_number} of {num_runs} {label}".strip()
            say(f"{printable(title)}: {run.rate('rows'):.2f} samples/s")

    groups = [RunGroup(label or output.resolve().name, runs) for label, runs in finished.items() if runs]
    return groups, failed
