"""The loss curves of the fast and the stock path over 20 steps of SmolLM2-135M, with all weights and with LoRA.

python benchmarks/curves.py

Exits with 1 if the two differ by more than 1e-3 at any step.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

GOAL = 1e-3
SETTINGS = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M", "prompt_template": "{src}\n", "do_train": True}
SETTINGS |= {"dataset_name_or_path": Path(__file__).parents[1] / "llm/data/e2e", "per_device_train_batch_size": 8}
SETTINGS |= {"max_steps": 20, "logging_steps": 1, "benchmark": True}
KINDS = {"all weights": {"learning_rate": 1e-4}, "LoRA": {"learning_rate": 1e-3, "lora": True}}


def curve(settings: dict) -> list[float]:
    with tempfile.TemporaryDirectory() as run:
        flags = [f"--{key}={value}" for key, value in {**SETTINGS, **settings, "output_dir": run}.items()]
        command = [sys.executable, "-m", "paddle_trainers", "finetune", *flags, *sys.argv[1:]]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(run, "benchmark.json").read_text())["steps"]["loss"]


def main() -> int:
    gaps = []
    for kind, settings in KINDS.items():
        fast, stock = (curve({**settings, "fast_path": path}) for path in (True, False))
        gaps.append(max(abs(a - b) for a, b in zip(fast, stock, strict=True)))
        print(f"{kind}: the loss goes from {fast[0]:.4f} to {fast[-1]:.4f}; the largest gap is {gaps[-1]:.1e}")
    return int(max(gaps) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
