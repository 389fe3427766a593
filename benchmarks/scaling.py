"""Time per token and memory of a LoRA step on SmolLM2-135M, as one row grows.

python benchmarks/scaling.py --lengths 256 512 1024 2560

Attention's work a token grows with the length, so the time a FLOP should stay level, and memory should grow linearly.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from paddle_trainers.models.hub import model_folder

MODEL = "HuggingFaceTB/SmolLM2-135M"


def measure(length: int, steps: int, scratch: Path) -> dict:
    """Every token is supervised. In SmolLM2's vocabulary " cat" is one token."""
    data = scratch / f"{length}.jsonl"
    data.write_text((json.dumps({"src": " cat", "tgt": " cat" * (length - 1)}) + "\n") * steps)
    settings = {
        "model_name_or_path": model_folder(MODEL),
        "dataset_name_or_path": data,
        "output_dir": scratch / "run",
        "max_length": 8192,
        "per_device_train_batch_size": 1,
        "benchmark_warmup_steps": 1,
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "paddle_trainers", "finetune", *flags, "--do_train", "--benchmark", "--lora"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((scratch / "run/benchmark.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 512, 1024, 2560])
    args = parser.parse_args()
    print("| tokens a row | ms a token | MFLOP a token | GFLOP/s | peak MiB | reader's share |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for length in args.lengths:
            steps = 1 + max(2, 3072 // length)
            record = measure(length, steps, Path(scratch))
            tokens_per_second = record["tokens_per_second"]
            flops_per_second = record["model_flops_per_second"]
            reader_share = record["phase_seconds"]["reader"] / record["step_seconds"]
            cells = [
                str(record["steps"]["real_tokens"][-1]),
                f"{1e3 / tokens_per_second:.2f}",
                f"{flops_per_second / tokens_per_second / 1e6:.0f}",
                f"{flops_per_second / 1e9:.0f}",
                f"{record['peak_memory_mb']:.0f}",
                f"{reader_share:.2%}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
