"""Activation memory and time of one LoRA step of SmolLM2-135M on one long row: one process, then split over ranks.

python benchmarks/sequence_parallel.py --length 4096 --ranks 2

A process's activation memory is its peak resident memory during the step, less what it held as the step began. Every
token is supervised, and the ranks share the cores that the one process had. Needs Linux with glibc.
"""

import argparse
import ctypes
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M"


def work(flags: list[str]) -> None:
    from paddle_trainers.cli.finetune import parse
    from paddle_trainers.jobs.build import build_job
    from paddle_trainers.parallel import process

    # isort: split
    from paddlenlp.trainer import TrainerCallback

    class Watch(TrainerCallback):
        def on_step_begin(self, *arguments, **named):
            ctypes.CDLL(None).malloc_trim(0)  # or memory that loading has freed would count as held
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            self.held, self.start = psutil.Process().memory_info().rss / 2**20, time.perf_counter()

        def on_step_end(self, *arguments, **named):
            self.result = {"mb": process.peak_resident_mb() - self.held, "seconds": time.perf_counter() - self.start}

    trainer = build_job(args := parse(flags)).trainer
    trainer.add_callback(watch := Watch())
    loss, record = trainer.train().training_loss, trainer.benchmark.record
    result = {**watch.result, "loss": loss, "norm": trainer.step_norm, "tokens": trainer.step_totals.real_tokens}
    result["talking"] = f"{record['phase_seconds']['communication']:.1f}" if record else ""  # the first rank's
    Path(args.output_dir, f"rank-{args.process_index}.json").write_text(json.dumps(result))


def measure(length: int, ranks: int, scratch: Path) -> list[dict]:
    """In SmolLM2's vocabulary " cat" is one token."""
    data, output = scratch / "row.jsonl", scratch / f"run-{ranks}"
    data.write_text(json.dumps({"src": " cat", "tgt": " cat" * (length - 1)}) + "\n")
    settings = {"model_name_or_path": MODEL, "dataset_name_or_path": data, "output_dir": output, "max_length": 8192}
    settings |= {"sequence_parallel_size": ranks, "max_steps": 1, "benchmark_warmup_steps": 0}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        master = f"--master=127.0.0.1:{probe.getsockname()[1]}"
    launcher = ["-m", "paddle.distributed.launch", "--host=127.0.0.1", master, f"--nproc_per_node={ranks}"]
    command = [sys.executable, *([*launcher, f"--log_dir={scratch}/log"] if ranks > 1 else []), __file__, "--worker"]
    flags = ["--do_train", "--benchmark", "--lora", *(f"--{key}={value}" for key, value in settings.items())]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{ranks} rank(s) failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return [json.loads((output / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (alone,), split = (measure(args.length, ranks, Path(scratch)) for ranks in (1, args.ranks))
    print(
        f"| {alone['tokens']:.0f} tokens | activation MiB | share | step, s | communication, s | loss | gradient norm |"
    )
    print("|---" * 7 + "|")
    for name, x in {"one process": alone, **{f"rank {rank}": x for rank, x in enumerate(split)}}.items():
        memory, times = f"{x['mb']:.0f} | {x['mb'] / alone['mb']:.1%}", f"{x['seconds']:.1f} | {x['talking']}"
        print(f"| {name} | {memory} | {times} | {x['loss']:.6f} | {x['norm']:.6f} |")


if __name__ == "__main__":
    work(sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
