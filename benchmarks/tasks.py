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
from speed import report

from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.models.hub import model_folder

ROOT, WORKS, SEED, UNTIMED = Path(__file__).parent.parent, ("classification", "embedding"), 42, 3


def make_spec(work: str, steps: int, threads: int) -> dict:
    """Our command reads the files itself. The peer gets the very rows of its steps, already tokenised."""
    config = json.loads((path := ROOT / f"llm/config/{work}.json").read_text())
    folder, batch = model_folder(config["model_name_or_path"]), config["per_device_train_batch_size"]
    lines = (ROOT / config["dataset_name_or_path"] / "train.jsonl").read_text("utf-8").splitlines()
    rows, codec = list(map(json.loads, lines)), TextTokenizer.from_folder(folder)
    names = sorted({row.get("label") for row in rows})
    items = [
        {
            "texts": codec.encode_many([row[key] for key in ("text", "text_a", "text_b") if key in row]),
            "label": row["score"] / config["max_score"] if work == "embedding" else names.index(row["label"]),
        }
        for step in islice(Plan(batch, seed=SEED).epoch(len(rows), 0), UNTIMED + steps)
        for row in map(rows.__getitem__, step)
    ]
    tokens = sum(len(ids) for item in items[UNTIMED * batch :] for ids in item["texts"])
    spec = {"job": work, "config": str(path), "model": str(folder), "labels": len(names), "threads": threads}
    return {**spec, "batch": batch, "steps": UNTIMED + steps, "untimed": UNTIMED, "rows": items, "tokens": tokens}


def measure(contender: str, spec: dict, peer_python: str | None = None) -> dict:
    """`contender` is ours or transformers, then any options of `peer_environment` after plus signs."""
    name, *options = contender.split("+")
    python, worker = (sys.executable, "ours") if name == "ours" else (peer_python, "peer")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "spec.json")
        path.write_text(json.dumps({**spec, "output": str(Path(scratch, "output"))}))
        command, env = (
            [python, Path(__file__).with_name(f"tasks_{worker}.py"), path],
            peer_environment(Path(scratch), options),
        )
        done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise SystemExit(f"{contender} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    return {**result, "speed": spec["tokens"] / result["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", required=True, help="a Python with torch, transformers and accelerate")
    parser.add_argument("--peers", nargs="*", default=["transformers+mkl+malloc"])
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--steps", type=int, default=40, help="timed steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    for work in args.works:
        spec, names = make_spec(work, args.steps, args.threads), ["ours", *args.peers]
        report(work, [{name: measure(name, spec, args.peer_python) for name in names} for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
