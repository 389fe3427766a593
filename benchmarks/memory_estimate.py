"""The estimate of `dry_run` beside the measured peak, on kinds of run that speed.py does not have.

python benchmarks/memory_estimate.py [NAME ...]
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CONFIGS = Path(__file__).parents[1] / "llm/config"
TRAINING = ["--benchmark", "--benchmark_warmup_steps", "0", "--max_steps", "2", "--warmup_steps", "0"]
RUNS = {
    "adafactor": ["quickstart.json", "--adafactor"],
    "recompute": ["quickstart.json", "--lora", "--recompute"],
    "packed rows": [
        "quickstart.json",
        "--lora",
        "--zero_padding",
        "--max_length",
        "1024",
        "--per_device_train_batch_size",
        "1",
    ],
    "stock path": ["quickstart.json", "--lora", "--fast_path", "false"],
    "seq2seq": ["seq2seq.json"],
    "classification": ["classification.json"],
    "adapter": ["adapter.json"],
}


def finetune(*words: object) -> str:
    command = [sys.executable, "-m", "paddle_trainers", "finetune", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=CONFIGS.parents[1]).stdout


def main() -> None:
    print("| run | estimated MiB | measured MiB | ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or RUNS:
        config, *flags = RUNS[name]
        with tempfile.TemporaryDirectory() as output_dir:
            words = [CONFIGS / config, *TRAINING, *flags, "--output_dir", output_dir]
            estimate = int(re.search(r"peak memory: about ([\d,]+)", finetune(*words, "--dry_run"))[1].replace(",", ""))
            finetune(*words)
            peak = json.loads(Path(output_dir, "benchmark.json").read_text())["peak_memory_mb"]
        print(f"| {name} | {estimate:,} | {peak:,.0f} | {estimate / peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
