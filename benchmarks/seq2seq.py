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
from speed import report

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.data.text.seq2seq import prepare_seq2seq
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.models.hub import model_folder

WORKS = ("train", "adafactor", "beams")
PROMPT, BATCH, SEED, UNTIMED = "describe: {src}", 8, 42, 2


def make_spec(work: str, args: argparse.Namespace) -> dict:
    """Our command reads the files itself. The peer gets the very rows of its steps, already tokenised."""
    folder, split = model_folder(args.model), "dev" if work == "beams" else "train"
    codec, settings = TextTokenizer.from_folder(folder), DataSettings(str(args.data), prompt_template=PROMPT)
    rows = prepare_seq2seq(settings, codec, [split], seed=SEED, positions=None)[split]
    spec = {"job": work, "model": str(folder), "threads": args.threads}
    if work == "beams":
        texts = [f"translate English to German: {rows.example(number).tgt}" for number in range(min(100, len(rows)))]
        return {**spec, "prompts": codec.encode_many(texts), "batch": 16, "new_tokens": 64, "beams": 4}
    steps = list(islice(Plan(BATCH, seed=SEED).epoch(len(rows), 0), UNTIMED + args.steps))
    items = [{key: array.tolist() for key, array in rows[number].items()} for step in steps for number in step]
    tokens = sum(len(ids) for item in items[UNTIMED * BATCH :] for ids in item.values())
    spec |= {"data": str(args.data), "prompt": PROMPT, "batch": BATCH, "steps": len(steps), "untimed": UNTIMED}
    return {**spec, "rows": items, "tokens": tokens}


def measure(contender: str, spec: dict, peer_python: str) -> dict:
    """`contender` is ours or transformers, then any options of `peer_environment` after plus signs."""
    name, *options = contender.split("+")
    python, worker = (sys.executable, "ours") if name == "ours" else (peer_python, "peer")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "spec.json")
        path.write_text(json.dumps({**spec, "output": str(Path(scratch, "output"))}))
        command = [python, Path(__file__).with_name(f"seq2seq_{worker}.py"), path]
        done = subprocess.run(command, env=peer_environment(Path(scratch), options), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{contender} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    return {**result, "speed": (spec.get("tokens") or sum(map(len, result["outputs"]))) / result["seconds"]}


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
    for work in args.works:
        spec, names = make_spec(work, args), ["ours", *args.peers]
        report(work, [{name: measure(name, spec, args.peer_python) for name in names} for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
