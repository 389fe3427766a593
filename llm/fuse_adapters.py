"""Trains an adapter for intents and one for similarity, fuses them for intents, and prints the three scores.

python llm/fuse_adapters.py [--key value ...]    # from the repository's root; the flags go to all three runs
"""

import json
import sys
from pathlib import Path

from paddle_trainers.cli.main import main

SCORES = {"adapter": "eval_accuracy", "adapter_similarity": "eval_spearman", "adapter_fusion": "eval_accuracy"}

if __name__ == "__main__":
    lines = []
    for name, score in SCORES.items():
        path = Path(__file__).with_name("config") / f"{name}.json"
        if status := main(["finetune", str(path), *sys.argv[1:]]):
            sys.exit(status)
        config = json.loads(path.read_text())
        value = json.loads(Path(config["output_dir"], "all_results.json").read_text())[score]
        lines.append(f"{config['adapter_name']:<12}{Path(config['dataset_name_or_path']).name:<12}{score} {value:.4f}")
    print("", *lines, sep="\n")
