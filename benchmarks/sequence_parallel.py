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


def run_rank(flags: list[str]) -> None:
    from paddle_trainers.cli.finetune import parse
    from paddle_trainers.jobs.build import build_job
    from paddle_trainers.parallel import process

    # isort: split
    from paddlenlp.trainer import TrainerCallback

    class StepMeter(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            ctypes.CDLL(None).malloc_trim(0)  # or memory that loading has freed would count as held
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            self.held_mb = psutil.Process().memory_info().rss / 2**20
            self.start = time.perf_counter()

        def on_step_end(self, *args, **kwargs):
            self.activation_mb = process.peak_resident_mb() - self.held_mb
            self.seconds = time.perf_counter() - self.start

    args = parse(flags)
    trainer = build_job(args).trainer
    meter = StepMeter()
    trainer.add_callback(meter)
    loss = trainer.train().training_loss
    record = trainer.benchmark.record  # only the first rank has one
    result = {
        "activation_mb": meter.activation_mb,
        "seconds": meter.seconds,
        "loss": loss,
        "grad_norm": trainer.step_norm,
        "tokens": trainer.step_totals.real_tokens,
        "communication": f"{record['phase_seconds']['communication']:.1f}" if record else "",
    }
    Path(args.output_dir, f"rank-{args.process_index}.json").write_text(json.dumps(result))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def measure(length: int, ranks: int, scratch: Path) -> list[dict]:
    """In SmolLM2's vocabulary " cat" is one token."""
    data = scratch / "row.jsonl"
    output = scratch / f"run-{ranks}"
    data.write_text(json.dumps({"src": " cat", "tgt": " cat" * (length - 1)}) + "\n")
    settings = {
        "model_name_or_path": MODEL,
        "dataset_name_or_path": data,
        "output_dir": output,
        "max_length": 8192,
        "sequence_parallel_size": ranks,
        "max_steps": 1,
        "benchmark_warmup_steps": 0,
    }
    command = [sys.executable]
    if ranks > 1:
        command += ["-m", "paddle.distributed.launch", "--host=127.0.0.1", f"--master=127.0.0.1:{free_port()}"]
        command += [f"--nproc_per_node={ranks}", f"--log_dir={scratch}/log"]
    command += [__file__, "--worker", "--do_train", "--benchmark", "--lora"]
    command += [f"--{key}={value}" for key, value in settings.items()]
    completed = subprocess.run(command, capture_output=True, text=True)
    if completed.returncode:
        raise SystemExit(f"{ranks} rank(s) failed:\n{completed.stdout[-2000:]}{completed.stderr[-2000:]}")
    return [json.loads((output / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (single,) = measure(args.length, 1, Path(scratch))
        results = {"one process": single}
        for rank, result in enumerate(measure(args.length, args.ranks, Path(scratch))):
            results[f"rank {rank}"] = result

    tokens = single["tokens"]
    print(f"| {tokens:.0f} tokens | activation MiB | share | step, s | communication, s | loss | gradient norm |")
    print("|---" * 7 + "|")
    for name, result in results.items():
        cells = [
            name,
            f"{result['activation_mb']:.0f}",
            f"{result['activation_mb'] / single['activation_mb']:.1%}",
            f"{result['seconds']:.1f}",
            result["communication"],
            f"{result['loss']:.6f}",
            f"{result['grad_norm']:.6f}",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        run_rank(sys.argv[2:])
    else:
        main()
