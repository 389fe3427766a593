"""Kills a run with SIGKILL at random moments, runs its command again, and compares it with the unbroken run.

    python benchmarks/kill_and_resume.py [--kills 20] [--seed 0]

A full run with NEFTune's noise and a LoRA run with dropout each get that many kills. Every other kill waits for a save
to begin. Exits with 1 unless every resumed run has the unbroken run's weights and log, to the last bit.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from paddle_trainers.bench.launch.builtin import write_builtin_job
from paddle_trainers.checkpoint.manifest import checkpoint_folder, checkpoint_steps, verify
from paddle_trainers.cli.main import main as paddle_trainers

KINDS = {"full": {"neftune": True}, "lora": {"lora": True, "lora_dropout": 0.1}}
# 11 rows at 3 a step make three epochs of four steps.
SETTINGS = {
    "max_train_samples": 11,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 3,
    "max_steps": 12,
    "save_steps": 3,
    "save_total_limit": 1,
    "benchmark": False,
    "report_to": "none",
    "threads": 1,
}
LOGGED_KEYS = ("step", "loss", "learning_rate", "grad_norm")
SAVES = 5  # four checkpoints and the final weights
# Each run is a process of its own, forked with Paddle already imported, so that no kill is wasted on the import.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["paddle_trainers.jobs.build", "paddle_trainers.trainers.arguments"])


def run_quietly(argv: list[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(paddle_trainers(argv))


def start(config: Path, settings: dict) -> multiprocessing.Process:
    argv = ["finetune", str(config)]
    for key, value in settings.items():
        argv += [f"--{key}", str(value)]
    process = PROCESSES.Process(target=run_quietly, args=(argv,))
    process.start()
    return process


def finish(config: Path, settings: dict) -> tuple[dict, list]:
    """Runs to the end, and returns the checksums of the weights and the logged figures."""
    run = settings["output_dir"]
    process = start(config, settings)
    process.join()
    if process.exitcode:
        sys.exit(f"The run in {run} ended with {process.exitcode}.")
    checksums = {name: entry for name, entry in verify(run)["files"].items() if name.endswith(".safetensors")}
    figures = []
    for line in (run / "metrics.jsonl").read_text().splitlines():
        event = json.loads(line)
        figures.append([event[key] for key in LOGGED_KEYS])
    return checksums, figures


def saves_in_progress(run: Path) -> set[str]:
    """The saves that have begun and not ended, and the checkpoints that are being deleted."""
    names = os.listdir(run) if run.exists() else []
    return {name.split(".")[1] for name in names if name.startswith((".checkpoint-", ".weights."))}


def start_and_kill(config: Path, settings: dict, saves: int, delay: float) -> bool:
    """Kills the run `delay` seconds after that many saves have begun. False if it had ended by then."""
    process = start(config, settings)
    saves_seen = set()
    while len(saves_seen) < saves and process.is_alive():
        saves_seen |= saves_in_progress(settings["output_dir"])
        time.sleep(0.0005)
    process.join(delay)
    process.kill()
    process.join()
    return process.exitcode == -signal.SIGKILL


def run_trials(config: Path, settings: dict, kills: int, rng: random.Random) -> tuple[int, int]:
    """How many resumed runs equal the unbroken one, and how many of the kills fell inside a save."""
    run = settings["output_dir"]
    began = time.perf_counter()
    unbroken = finish(config, settings)
    run_seconds = time.perf_counter() - began

    kills_done = 0
    equal_runs = 0
    kills_in_save = 0
    while kills_done < kills:
        shutil.rmtree(run, ignore_errors=True)
        if kills_done % 2:
            saves = rng.randint(1, SAVES)
            delay = rng.expovariate(50)
        else:
            saves = 0
            delay = rng.uniform(0, run_seconds)
        if not start_and_kill(config, settings, saves, delay):
            continue
        kills_done += 1

        steps = [verify(checkpoint_folder(run, step))["step"] for step in checkpoint_steps(run)]
        cut_short = sorted(saves_in_progress(run))
        if cut_short:
            kills_in_save += 1
        same = finish(config, settings) == unbroken
        if same:
            equal_runs += 1
        print(f"  kill {kills_done}: checkpoints {steps}, cut short {cut_short}: {'same' if same else 'DIFFERENT'}")
    shutil.rmtree(run)
    return equal_runs, kills_in_save


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        config = write_builtin_job(Path(scratch))
        base_model = Path(scratch, "base")
        finish(config, {**SETTINGS, "output_dir": base_model})
        for kind, kind_settings in KINDS.items():
            settings = {
                **SETTINGS,
                "model_name_or_path": base_model,
                "continue_training": True,
                "output_dir": Path(scratch, "run"),
                **kind_settings,
            }
            equal_runs, kills_in_save = run_trials(config, settings, args.kills, random.Random(args.seed))
            print(
                f"{kind}: {equal_runs} of {args.kills} resumed runs equal the unbroken one; "
                f"{kills_in_save} kills were in a save"
            )
            if equal_runs != args.kills:
                passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
