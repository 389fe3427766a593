"""Training speed of classification and embedding on MiniLM, beside transformers on the same rows and threads.

python benchmarks/tasks.py --peer-python .venv-peer/bin/python

Each work is a shipped config, cut to some steps. Each measurement is a fresh process; each round runs every contender.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

from peer_environment import peer_environment
from speed import read_result, report

from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.models.hub import model_folder

ROOT = Path(__file__).parent.parent
WORKS = ("classification", "embedding")
SEED = 42
UNTIMED_STEPS = 3


def make_spec(work: str, steps: int, threads: int) -> dict:
    """Our command reads the files itself. The peer gets the very rows of its steps, already tokenised."""
    config_file = ROOT / f"llm/config/{work}.json"
    config = json.loads(config_file.read_text())
    batch_size = config["per_device_train_batch_size"]
    folder = model_folder(config["model_name_or_path"])
    tokenizer = TextTokenizer.from_folder(folder)
    lines = (ROOT / config["dataset_name_or_path"] / "train.jsonl").read_text("utf-8").splitlines()
    examples = [json.loads(line) for line in lines]
    label_names = sorted({example.get("label") for example in examples})

    rows = []
    for step in islice(Plan(batch_size, seed=SEED).epoch(len(examples), 0), UNTIMED_STEPS + steps):
        for index in step:
            example = examples[index]
            texts = [example[key] for key in ("text", "text_a", "text_b") if key in example]
            if work == "embedding":
                label = example["score"] / config["max_score"]
            else:
                label = label_names.index(example["label"])
            rows.append({"texts": tokenizer.encode_many(texts), "label": label})
    timed_rows = rows[UNTIMED_STEPS * batch_size :]
    return {
        "job": work,
        "config": str(config_file),
        "model": str(folder),
        "labels": len(label_names),
        "threads": threads,
        "batch": batch_size,
        "steps": UNTIMED_STEPS + steps,
        "untimed": UNTIMED_STEPS,
        "rows": rows,
        "tokens": sum(len(ids) for row in timed_rows for ids in row["texts"]),
    }


def measure(contender: str, spec: dict, peer_python: str | None = None) -> dict:
    """`contender` is ours or transformers, then any options of `peer_environment` after plus signs."""
    name, *options = contender.split("+")
    if name == "ours":
        python = sys.executable
        worker = Path(__file__).with_name("tasks_ours.py")
    else:
        python = peer_python
        worker = Path(__file__).with_name("tasks_peer.py")
    with tempfile.TemporaryDirectory() as scratch:
        spec_file = Path(scratch, "spec.json")
        spec_file.write_text(json.dumps({**spec, "output": str(Path(scratch, "output"))}))
        env = peer_environment(Path(scratch), options)
        completed = subprocess.run([python, worker, spec_file], env=env, capture_output=True, text=True, cwd=ROOT)
    return read_result(contender, completed, spec)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", required=True, help="a Python with torch, transformers and accelerate")
    parser.add_argument("--peers", nargs="*", default=["transformers+mkl+malloc"])
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--steps", type=int, default=40, help="timed steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    contenders = ["ours", *args.peers]
    for work in args.works:
        spec = make_spec(work, args.steps, args.threads)
        rounds = []
        for _ in range(args.rounds):
            rounds.append({name: measure(name, spec, args.peer_python) for name in contenders})
        report(work, rounds)


if __name__ == "__main__":
    main()
