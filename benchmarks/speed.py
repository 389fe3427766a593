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
from typing import NamedTuple

from peer_environment import peer_environment

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.models.hub import model_folder


class TrainingWork(NamedTuple):
    dataset: str
    lora: bool
    untimed_steps: int
    timed_steps: int


WORKERS = Path(__file__).parent / "workers"
MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "{src}\n"
BATCH_SIZE = 8
SEED = 42
TRAINING = {
    "e2e-full": TrainingWork("e2e", lora=False, untimed_steps=2, timed_steps=6),
    "e2e-lora": TrainingWork("e2e", lora=True, untimed_steps=2, timed_steps=6),
    "scitldr-lora": TrainingWork("scitldr", lora=True, untimed_steps=1, timed_steps=3),
}
WORKS = [*TRAINING, "decode"]
TRL_DECODING_OPTIONS = ("mkl", "malloc")
TRL_TRAINING_OPTIONS = ("mkl", "malloc", "padding_free", "compile")


def dataset_name(work: str) -> str:
    return TRAINING[work].dataset if work in TRAINING else "e2e"


def load_dataset(folder: Path, split: str):
    settings = DataSettings(dataset_name_or_path=str(folder), prompt_template=PROMPT)
    tokenizer = TextTokenizer.from_folder(model_folder(MODEL, weights=False))
    return prepare(settings, tokenizer, [split], seed=SEED, generation=True)[split]


def training_spec(work: str, data: Path) -> dict:
    """Our command reads the files itself. The peers get the very rows of its steps, already tokenised."""
    name, lora, untimed_steps, timed_steps = TRAINING[work]
    dataset = load_dataset(data / name, "train")
    steps = list(islice(Plan(BATCH_SIZE, seed=SEED).epoch(len(dataset), 0), untimed_steps + timed_steps))
    rows = []
    for step in steps:
        for index in step:
            rows.append({key: array.tolist() for key, array in dataset[index].items()})
    timed_rows = rows[untimed_steps * BATCH_SIZE :]
    return {
        "job": "train",
        "model": str(model_folder(MODEL)),
        "data": str(data / name),
        "lora": lora,
        "batch": BATCH_SIZE,
        "rows": rows,
        "steps": len(steps),
        "untimed": untimed_steps,
        "tokens": sum(len(row["input_ids"]) for row in timed_rows),
    }


def train_model_for_decoding(data: Path, scratch: Path) -> Path:
    """Fine-tunes on E2E, and returns the folder of the export."""
    run = scratch / "run"
    exported = scratch / "tuned"
    command = [sys.executable, "-m", "paddle_trainers"]
    flags = ["--model_name_or_path", MODEL, "--dataset_name_or_path", data / "e2e", "--prompt_template", PROMPT]
    flags += ["--do_train", "--max_steps", "40", "--learning_rate", "1e-4", "--output_dir", run]
    subprocess.run([*command, "finetune", *flags], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([*command, "export", run, "--to", exported], check=True, stdout=subprocess.DEVNULL)
    return exported


def decoding_spec(data: Path, tuned: Path | None, scratch: Path) -> dict:
    if tuned is None:
        tuned = train_model_for_decoding(data, scratch)
    dataset = load_dataset(data / "e2e", "dev")
    stride = max(round(len(dataset) / 110), 1)
    prompts = [dataset.example(index).prompt_ids for index in range(0, len(dataset), stride)]
    return {"job": "decode", "model": str(tuned), "prompts": prompts, "batch": 16, "new_tokens": 64}


def read_result(contender: str, completed: subprocess.CompletedProcess, spec: dict) -> dict:
    """A worker's result, with its `speed`: trained or generated tokens a second."""
    if completed.returncode:
        raise SystemExit(f"{contender} failed with status {completed.returncode}:\n{completed.stderr[-2000:]}")
    result = json.loads(completed.stdout.splitlines()[-1])
    tokens = spec.get("tokens") or sum(len(output) for output in result["outputs"])
    return {**result, "speed": tokens / result["seconds"]}


def measure(contender: str, spec: dict, args: argparse.Namespace, scratch: Path) -> dict:
    """`contender` is a worker's name, then its options after plus signs."""
    worker, *options = contender.split("+")
    env = peer_environment(scratch, options)
    spec = {**spec, "options": options, "threads": args.threads, "output": str(scratch / "output"), "prompt": PROMPT}
    spec_file = scratch / "spec.json"
    spec_file.write_text(json.dumps(spec))
    python = args.peer_python if worker == "trl" else sys.executable
    command = [python, WORKERS / f"run_{worker}.py", spec_file]
    completed = subprocess.run(command, env=env, capture_output=True, text=True)
    result = read_result(contender, completed, spec)
    print(f"  {contender}: {result['speed']:.1f} tokens/s, {result['peak_mb']:.0f} MiB", file=sys.stderr, flush=True)
    return result


def best_trl(spec: dict, args: argparse.Namespace, scratch: Path) -> str:
    """Tries each option on top of the best set so far, and keeps it if it is faster."""
    options = TRL_TRAINING_OPTIONS if spec["job"] == "train" else TRL_DECODING_OPTIONS
    best = "trl"
    best_speed = measure(best, spec, args, scratch)["speed"]
    for option in options:
        candidate = f"{best}+{option}"
        speed = measure(candidate, spec, args, scratch)["speed"]
        if speed > best_speed:
            best = candidate
            best_speed = speed
    return best


def choose_contenders(work: str, spec: dict, args: argparse.Namespace, scratch: Path) -> list[str]:
    trl = args.trl or [best_trl(spec, args, scratch)]
    others = ["paddlenlp", "products"] if work in TRAINING else ["paddlenlp"]
    return ["ours", *trl, *(name for name in others if name not in args.without)]


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def describe_check(result: dict, ours: dict) -> str:
    """What shows that a contender did the same work as ours."""
    if "outputs" in result:
        same = sum(output == our_output for output, our_output in zip(result["outputs"], ours["outputs"], strict=True))
        return f"{same} of {len(ours['outputs'])} texts equal ours"
    if "first_loss" in result:
        return f"first loss {result['first_loss']:.4f}"
    return ""


def report(work: str, rounds: list[dict[str, dict]]) -> None:
    print(f"\n| {work} | tokens/s | ours is this many times as fast | peak MiB | check |\n|---|---|---|---|---|")
    first_round = rounds[0]
    for name in first_round:
        speeds = [results[name]["speed"] for results in rounds]
        ratios = [results["ours"]["speed"] / results[name]["speed"] for results in rounds]
        memory = statistics.median(results[name]["peak_mb"] for results in rounds)
        check = describe_check(first_round[name], first_round["ours"])
        print(f"| {name} | {spread(speeds, 0)} | {spread(ratios, 2)} | {memory:.0f} | {check} |", flush=True)
    phases = rounds[-1]["ours"].get("phases")
    if phases:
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
    works = args.works or [work for work in WORKS if (args.data / dataset_name(work)).is_dir()]
    if not works:
        parser.error(f"{args.data} holds neither e2e nor scitldr")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for work in works:
            spec = training_spec(work, args.data) if work in TRAINING else decoding_spec(args.data, args.tuned, scratch)
            contenders = choose_contenders(work, spec, args, scratch)
            rounds = []
            for _ in range(args.rounds):
                rounds.append({name: measure(name, spec, args, scratch) for name in contenders})
            if rounds:
                report(work, rounds)


if __name__ == "__main__":
    main()
