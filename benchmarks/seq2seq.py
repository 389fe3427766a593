"""Training and beam search with t5-small, beside transformers on the same rows, threads and precision.

python benchmarks/seq2seq.py --data llm/data/e2e --peer-python .venv-peer/bin/python

`train` and `adafactor` fine-tune on the data's training rows. `beams` translates the targets of 100 dev rows into
German with 4 beams, and counts the equal texts. Each measurement is a fresh process; each round runs every contender.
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

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.data.text.seq2seq import prepare_seq2seq
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.models.hub import model_folder

WORKS = ("train", "adafactor", "beams")
PROMPT = "describe: {src}"
BATCH_SIZE = 8
SEED = 42
UNTIMED_STEPS = 2


def make_spec(work: str, args: argparse.Namespace) -> dict:
    """Our command reads the files itself. The peer gets the very rows of its steps, already tokenised."""
    folder = model_folder(args.model)
    split = "dev" if work == "beams" else "train"
    tokenizer = TextTokenizer.from_folder(folder)
    settings = DataSettings(dataset_name_or_path=str(args.data), prompt_template=PROMPT)
    dataset = prepare_seq2seq(settings, tokenizer, [split], seed=SEED, positions=None)[split]
    spec = {"job": work, "model": str(folder), "threads": args.threads}
    if work == "beams":
        count = min(100, len(dataset))
        texts = [f"translate English to German: {dataset.example(index).tgt}" for index in range(count)]
        return {**spec, "prompts": tokenizer.encode_many(texts), "batch": 16, "new_tokens": 64, "beams": 4}

    steps = list(islice(Plan(BATCH_SIZE, seed=SEED).epoch(len(dataset), 0), UNTIMED_STEPS + args.steps))
    rows = []
    for step in steps:
        for index in step:
            rows.append({key: array.tolist() for key, array in dataset[index].items()})
    timed_rows = rows[UNTIMED_STEPS * BATCH_SIZE :]
    return {
        **spec,
        "data": str(args.data),
        "prompt": PROMPT,
        "batch": BATCH_SIZE,
        "steps": len(steps),
        "untimed": UNTIMED_STEPS,
        "rows": rows,
        "tokens": sum(len(ids) for row in timed_rows for ids in row.values()),
    }


def measure(contender: str, spec: dict, peer_python: str) -> dict:
    """`contender` is ours or transformers, then any options of `peer_environment` after plus signs."""
    name, *options = contender.split("+")
    if name == "ours":
        python = sys.executable
        worker = Path(__file__).with_name("seq2seq_ours.py")
    else:
        python = peer_python
        worker = Path(__file__).with_name("seq2seq_peer.py")
    with tempfile.TemporaryDirectory() as scratch:
        spec_file = Path(scratch, "spec.json")
        spec_file.write_text(json.dumps({**spec, "output": str(Path(scratch, "output"))}))
        env = peer_environment(Path(scratch), options)
        completed = subprocess.run([python, worker, spec_file], env=env, capture_output=True, text=True)
    return read_result(contender, completed, spec)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder with train and dev")
    parser.add_argument("--peer-python", required=True, help="a Python with torch, transformers and accelerate")
    parser.add_argument("--peers", nargs="*", default=["transformers+mkl+malloc"])
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=10, help="timed steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    contenders = ["ours", *args.peers]
    for work in args.works:
        spec = make_spec(work, args)
        rounds = []
        for _ in range(args.rounds):
            rounds.append({name: measure(name, spec, args.peer_python) for name in contenders})
        report(work, rounds)


if __name__ == "__main__":
    main()
