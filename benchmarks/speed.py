"""Our speed and memory beside TRL's and stock PaddleNLP's, on the same rows, threads and precision.

python benchmarks/speed.py --data DATA --peer-python .venv-peer/bin/python

DATA holds the folders e2e and scitldr. Every measurement is a fresh process, and each round runs every contender.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

from peer_environment import peer_environment

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.models.hub import model_folder

WORKERS = Path(__file__).parent / "workers"
MODEL, PROMPT, BATCH, SEED = "HuggingFaceTB/SmolLM2-135M", "{src}\n", 8, 42
# Each work's data, whether it uses LoRA, and its untimed and timed steps.
TRAINING = {"e2e-full": ("e2e", False, 2, 6), "e2e-lora": ("e2e", True, 2, 6), "scitldr-lora": ("scitldr", True, 1, 3)}
WORKS = [*TRAINING, "decode"]
TRL_OPTIONS = ("mkl", "malloc", "padding_free", "compile")


def load_rows(folder: Path, split: str):
    settings = DataSettings(dataset_name_or_path=str(folder), prompt_template=PROMPT)
    codec = TextTokenizer.from_folder(model_folder(MODEL, weights=False))
    return prepare(settings, codec, [split], seed=SEED, generation=True)[split]


def training_spec(work: str, data: Path) -> dict:
    """Our command reads the files itself. The peers get the very rows of its steps, already tokenised."""
    name, lora, untimed, timed = TRAINING[work]
    rows = load_rows(data / name, "train")
    steps = list(islice(Plan(BATCH, seed=SEED).epoch(len(rows), 0), untimed + timed))
    items = [{key: array.tolist() for key, array in rows[number].items()} for step in steps for number in step]
    tokens = sum(len(item["input_ids"]) for item in items[untimed * BATCH :])
    settings = {"model": str(model_folder(MODEL)), "data": str(data / name), "lora": lora, "batch": BATCH}
    return {**settings, "job": "train", "rows": items, "steps": len(steps), "untimed": untimed, "tokens": tokens}


def decoding_spec(data: Path, tuned: Path | None, scratch: Path) -> dict:
    if tuned is None:
        tuned, command = scratch / "tuned", [sys.executable, "-m", "paddle_trainers"]
        flags = ["--model_name_or_path", MODEL, "--dataset_name_or_path", data / "e2e", "--prompt_template", PROMPT]
        flags += ["--do_train", "--max_steps", "40", "--learning_rate", "1e-4", "--output_dir", scratch / "run"]
        for words in (["finetune", *flags], ["export", scratch / "run", "--to", tuned]):
            subprocess.run([*command, *words], check=True, stdout=subprocess.DEVNULL)
    rows = load_rows(data / "e2e", "dev")
    prompts = [rows.example(number).prompt_ids for number in range(0, len(rows), max(round(len(rows) / 110), 1))]
    return {"job": "decode", "model": str(tuned), "prompts": prompts, "batch": 16, "new_tokens": 64}


def measure(contender: str, spec: dict, args: argparse.Namespace, scratch: Path) -> dict:
    """`contender` is a worker's name, then its options after plus signs."""
    worker, *options = contender.split("+")
    env = peer_environment(scratch, options)
    path = scratch / "spec.json"
    own = {"options": options, "threads": args.threads, "output": str(scratch / "output"), "prompt": PROMPT}
    path.write_text(json.dumps({**spec, **own}))
    python = args.peer_python if worker == "trl" else sys.executable
    done = subprocess.run([python, WORKERS / f"run_{worker}.py", path], env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{contender} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    result["speed"] = (spec.get("tokens") or sum(map(len, result["outputs"]))) / result["seconds"]
    print(f"  {contender}: {result['speed']:.1f} tokens/s, {result['peak_mb']:.0f} MiB", file=sys.stderr, flush=True)
    return result


def best_trl(spec: dict, args: argparse.Namespace, scratch: Path) -> str:
    """Tries each option on top of the best set so far, and keeps it if it is faster."""
    best, speed = "trl", measure("trl", spec, args, scratch)["speed"]
    for option in TRL_OPTIONS if spec["job"] == "train" else TRL_OPTIONS[:2]:
        if (tried := measure(f"{best}+{option}", spec, args, scratch)["speed"]) > speed:
            best, speed = f"{best}+{option}", tried
    return best


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def report(work: str, rounds: list[dict[str, dict]]) -> None:
    print(f"\n| {work} | tokens/s | ours is this many times as fast | peak MiB | check |\n|---|---|---|---|---|")
    for name, first in rounds[0].items():
        speeds, ours = [results[name]["speed"] for results in rounds], rounds[0]["ours"]
        ratios = [results["ours"]["speed"] / results[name]["speed"] for results in rounds]
        memory = statistics.median(results[name]["peak_mb"] for results in rounds)
        if "outputs" in first:
            same = sum(a == b for a, b in zip(first["outputs"], ours["outputs"], strict=True))
            check = f"{same} of {len(ours['outputs'])} texts equal ours"
        else:
            check = f"first loss {first['first_loss']:.4f}" if "first_loss" in first else ""
        print(f"| {name} | {spread(speeds, 0)} | {spread(ratios, 2)} | {memory:.0f} | {check} |", flush=True)
    if phases := rounds[-1]["ours"].get("phases"):
        print("\nOur step, in ms:", ", ".join(f"{name} {seconds * 1e3:.1f}" for name, seconds in phases.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer-python", required=True, help="a Python with torch, transformers, trl and peft")
    parser.add_argument("--works", nargs="+", choices=WORKS, help="by default, all whose data is there")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--trl", nargs="+", help="TRL's settings, such as trl+mkl; by default the fastest are searched")
    parser.add_argument("--without", nargs="+", default=[], choices=("paddlenlp", "products"), help="to save time")
    parser.add_argument("--tuned", type=Path, help="an exported model to decode with; by default one is trained")
    args = parser.parse_args()
    works = args.works or [work for work in WORKS if (args.data / TRAINING.get(work, ("e2e",))[0]).is_dir()]
    if not works:
        parser.error(f"{args.data} holds neither e2e nor scitldr")
    with tempfile.TemporaryDirectory() as folder:
        for work in works:
            scratch = Path(folder)
            spec = training_spec(work, args.data) if work in TRAINING else decoding_spec(args.data, args.tuned, scratch)
            others = [name for name in ["paddlenlp", *["products"] * (work in TRAINING)] if name not in args.without]
            contenders = ["ours", *(args.trl or [best_trl(spec, args, scratch)]), *others]
            rounds = [{name: measure(name, spec, args, scratch) for name in contenders} for _ in range(args.rounds)]
            if rounds:
                report(work, rounds)


if __name__ == "__main__":
    main()
