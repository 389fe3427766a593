"""DPO with LoRA on SmolLM2-135M beside TRL's DPOTrainer: pairs a second, peak memory and dev accuracy.

python benchmarks/preferences.py llm/data/politeness --peer-python .venv-peer/bin/python

DATA holds train.jsonl and dev.jsonl, with `prompt`, `chosen` and `rejected`. Both trainers get the recipe of
llm/config/dpo.json, and the same pairs in the same order. The time covers the reference's pass over those pairs and
every step; the dev pairs are ranked after that. Exits with 1 if a goal is missed.
"""

import argparse
import json
import sys
import tempfile
from itertools import chain, islice
from pathlib import Path

from speed import Bench
from workloads import SEED

from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.models.hub import model_folder

CONFIG = Path(__file__).parents[1] / "llm" / "config" / "dpo.json"
RECIPE = json.loads(CONFIG.read_text())
# Of each group, the search keeps the fastest option, or none. Its padding-free mode is not offered for DPO.
TRL_OPTIONS = [["mkl"], ["malloc"], ["precompute"], ["autocast", "bf16_weights"], ["compile"]]

LEAST_ACCURACY = 0.70
MOST_ACCURACY_GAP = 0.03
LEAST_SPEEDUP = 2.5
MOST_MEMORY_SHARE = 0.5


def read_pairs(path: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def make_spec(data: Path, steps: int) -> dict:
    """Our command reads the files itself. TRL gets the very pairs of its steps."""
    pairs = read_pairs(data / "train.jsonl")
    plan = Plan(RECIPE["per_device_train_batch_size"], seed=SEED)
    order = list(chain.from_iterable(islice(plan.epoch(len(pairs), 0), steps)))
    if len(order) < steps * plan.rows_per_step:
        raise SystemExit(f"{data} has too few pairs for {steps} whole steps of one epoch. Lower --steps.")
    return {
        "job": "dpo",
        "config": str(CONFIG),
        "recipe": RECIPE,
        "model": str(model_folder(RECIPE["model_name_or_path"])),
        "data": str(data),
        "steps": steps,
        "file_rows": len(pairs),
        "rows": [pairs[index] for index in order],
        "dev": read_pairs(data / "dev.jsonl"),
        "tokens": len(order),
        "unit": "pairs",
    }


def report(results: dict[str, dict]) -> bool:
    """Returns whether ours, which comes first, meets every goal."""
    print("| | pairs/s | peak MiB | dev accuracy | dev margin |\n|---|---|---|---|---|")
    for name, result in results.items():
        figures = "{speed:.2f} | {peak_mb:.0f} | {accuracy:.1%} | {margin:.3f}".format_map(result)
        print(f"| {name} | {figures} |")
    ours, *_, peer = results.values()
    speedup = ours["speed"] / peer["speed"]
    memory_share = ours["peak_mb"] / peer["peak_mb"]
    print(f"\n{speedup:.2f} times TRL's speed (goal {LEAST_SPEEDUP}), in {memory_share:.0%} of its memory.")
    is_accurate = ours["accuracy"] >= max(LEAST_ACCURACY, peer["accuracy"] - MOST_ACCURACY_GAP)
    return is_accurate and speedup >= LEAST_SPEEDUP and memory_share <= MOST_MEMORY_SHARE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--peer-python", required=True, help="a Python with peer-requirements.txt")
    parser.add_argument("--steps", type=int, default=RECIPE["max_steps"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--trl", help="TRL's options, such as trl+mkl+malloc; by default the fastest are searched")
    parser.set_defaults(llama_bench=None)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(make_spec(args.data, args.steps), args, Path(scratch))
        peer = args.trl or bench.fastest("trl", TRL_OPTIONS)  # in whole runs: a few steps would understate bf16
        results = {contender: bench.measure(contender) for contender in ("ours+bf16", "ours", peer)}
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
