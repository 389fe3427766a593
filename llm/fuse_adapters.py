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
    for name, metric in SCORES.items():
        config_file = Path(__file__).with_name("config") / f"{name}.json"
        status = main(["finetune", str(config_file), *sys.argv[1:]])
        if status:
            sys.exit(status)
        config = json.loads(config_file.read_text())
        results = json.loads(Path(config["output_dir"], "all_results.json").read_text())
        dataset = Path(config["dataset_name_or_path"]).name
        lines.append(f"{config['adapter_name']:<12}{dataset:<12}{metric} {results[metric]:.4f}")
    print("", *lines, sep="\n")
