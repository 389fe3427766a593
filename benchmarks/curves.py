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
SETTINGS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M",
    "prompt_template": "{src}\n",
    "do_train": True,
    "dataset_name_or_path": Path(__file__).parents[1] / "llm/data/e2e",
    "per_device_train_batch_size": 8,
    "max_steps": 20,
    "logging_steps": 1,
    "benchmark": True,
}
KINDS = {"all weights": {"learning_rate": 1e-4}, "LoRA": {"learning_rate": 1e-3, "lora": True}}


def loss_curve(settings: dict) -> list[float]:
    with tempfile.TemporaryDirectory() as output_dir:
        flags = [f"--{key}={value}" for key, value in {**SETTINGS, **settings, "output_dir": output_dir}.items()]
        command = [sys.executable, "-m", "paddle_trainers", "finetune", *flags, *sys.argv[1:]]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(output_dir, "benchmark.json").read_text())["steps"]["loss"]


def main() -> int:
    gaps = []
    for kind, settings in KINDS.items():
        fast = loss_curve({**settings, "fast_path": True})
        stock = loss_curve({**settings, "fast_path": False})
        gap = max(abs(fast_loss - stock_loss) for fast_loss, stock_loss in zip(fast, stock, strict=True))
        gaps.append(gap)
        print(f"{kind}: the loss goes from {fast[0]:.4f} to {fast[-1]:.4f}; the largest gap is {gap:.1e}")
    return 1 if max(gaps) > GOAL else 0


if __name__ == "__main__":
    sys.exit(main())
