"""The quick start in bf16, beside the same in float32 with three seeds.

python benchmarks/bf16_quality.py

A processor without bf16 instructions emulates them, so that the products are rounded as on one that has them.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from paddle_trainers.kernels.cpu.bf16 import has_instructions

ROOT = Path(__file__).parents[1]
SEEDS = (42, 1, 2)
SCORES = ("eval_ppl", "eval_rougel", "eval_bleu4")
EMULATION = f"-mavx2 -mfma -include '{ROOT / 'benchmarks/bf16_on_avx2.h'}'"


def loss_curve(seed: int, bf16: bool) -> np.ndarray:
    """Also prints the run's scores."""
    env = dict(os.environ)
    if bf16 and not has_instructions():
        env["PADDLE_TRAINERS_CXXFLAGS"] = EMULATION
    with tempfile.TemporaryDirectory() as output_dir:
        flags = [f"--seed={seed}", f"--bf16={bf16}", "--eval_on_start=false", f"--output_dir={output_dir}"]
        command = [sys.executable, "llm/run_finetune.py", "llm/config/quickstart.json", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=env, cwd=ROOT)
        results = json.loads(Path(output_dir, "all_results.json").read_text())
        losses = json.loads(Path(output_dir, "benchmark.json").read_text())["steps"]["loss"]
    scores = " | ".join(f"{results[name]:.4f}" for name in SCORES)
    print(f"| {'bf16' if bf16 else 'float32'} | {seed} | {scores} |", flush=True)
    return np.array(losses)


def main() -> None:
    print(f"| precision | seed | {' | '.join(SCORES)} |")
    rounded = loss_curve(SEEDS[0], bf16=True)
    exact, *_ = [loss_curve(seed, bf16=False) for seed in SEEDS]
    gaps = abs(rounded / exact - 1)
    print(
        f"Over {len(gaps)} steps, the losses differ by {gaps.mean():.2%} on average, and by {gaps.max():.2%} at most."
    )


if __name__ == "__main__":
    main()
