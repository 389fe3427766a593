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
SETTINGS = {"max_train_samples": 11, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
SETTINGS |= {"max_steps": 12, "save_steps": 3, "save_total_limit": 1, "benchmark": False, "report_to": "none"}
SETTINGS |= {"threads": 1}
SAVES = 5  # four checkpoints and the final weights
# Each run is a process of its own, forked with Paddle already imported, so that no kill is wasted on the import.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["paddle_trainers.jobs.build", "paddle_trainers.trainers.arguments"])


def _quietly(words: list[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(paddle_trainers(words))


def start(config: Path, settings: dict) -> multiprocessing.Process:
    flags = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    process = PROCESSES.Process(target=_quietly, args=(["finetune", str(config), *flags],))
    process.start()
    return process


def finish(config: Path, settings: dict) -> tuple[dict, list]:
    """Runs to the end, and returns the checksums of the weights and the logged figures."""
    process, run = start(config, settings), settings["output_dir"]
    process.join()
    if process.exitcode:
        sys.exit(f"The run in {run} ended with {process.exitcode}.")
    events = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    checksums = {name: entry for name, entry in verify(run)["files"].items() if name.endswith(".safetensors")}
    return checksums, [[event[key] for key in ("step", "loss", "learning_rate", "grad_norm")] for event in events]


def saving(run: Path) -> set[str]:
    """The saves that have begun and not ended, and the checkpoints that are being deleted."""
    names = os.listdir(run) if run.exists() else []
    return {name.split(".")[1] for name in names if name.startswith((".checkpoint-", ".weights."))}


def kill(config: Path, settings: dict, save: int, delay: float) -> bool:
    """Kills the run `delay` seconds after that many saves have begun. False if it had ended by then."""
    process, seen = start(config, settings), set()
    while len(seen) < save and process.is_alive():
        seen |= saving(settings["output_dir"])
        time.sleep(0.0005)
    process.join(delay)
    process.kill()
    process.join()
    return process.exitcode == -signal.SIGKILL


def trials(config: Path, settings: dict, kills: int, draw: random.Random) -> tuple[int, int]:
    """How many resumed runs equal the unbroken one, and how many of the kills fell inside a save."""
    run, began = settings["output_dir"], time.perf_counter()
    unbroken = finish(config, settings)
    seconds, done, equal, in_save = time.perf_counter() - began, 0, 0, 0
    while done < kills:
        shutil.rmtree(run, ignore_errors=True)
        save, delay = (draw.randint(1, SAVES), draw.expovariate(50)) if done % 2 else (0, draw.uniform(0, seconds))
        if not kill(config, settings, save, delay):
            continue
        steps = [verify(checkpoint_folder(run, step))["step"] for step in checkpoint_steps(run)]
        cut_short, same = sorted(saving(run)), finish(config, settings) == unbroken
        done, equal, in_save = done + 1, equal + same, in_save + bool(cut_short)
        print(f"  kill {done}: checkpoints {steps}, cut short {cut_short}: {'same' if same else 'DIFFERENT'}")
    shutil.rmtree(run)
    return equal, in_save


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args, passed = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        config, base = write_builtin_job(Path(scratch)), Path(scratch, "base")
        finish(config, {**SETTINGS, "output_dir": base})
        places = {"model_name_or_path": base, "continue_training": True, "output_dir": Path(scratch, "run")}
        for kind, own in KINDS.items():
            equal, in_save = trials(config, {**SETTINGS, **places, **own}, args.kills, random.Random(args.seed))
            print(
                f"{kind}: {equal} of {args.kills} resumed runs equal the unbroken one; {in_save} kills were in a save"
            )
            passed &= equal == args.kills
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
