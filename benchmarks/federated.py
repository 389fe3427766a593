"""Isolated training, FedAvg and ATC on shards of three data sets, at equal optimizer steps, over several seeds.

    python benchmarks/federated.py --data DATA --output output/federated-benchmark

DATA holds banking77, xquad_en and e2e. Each finished run is kept, so the command goes on where it stopped.
"""

import argparse
import json
import shutil
import statistics
import time
from contextlib import redirect_stdout
from pathlib import Path

from paddle_trainers.federated.federation import Federation
from paddle_trainers.federated.in_process import run_in_process
from paddle_trainers.storage import write_json, write_text

SETS = {
    "banking77": {"task": "classification", "per_device_train_batch_size": 32},
    "xquad_en": {"task": "span_qa", "per_device_train_batch_size": 8},
    "e2e": {"task": "seq2seq", "per_device_train_batch_size": 12, "tgt_length": 48, "max_eval_samples": 150},
}
SCORES = (
    ("banking77", "accuracy"),
    ("xquad_en", "f1"),
    ("xquad_en", "exact_match"),
    ("e2e", "rougel"),
    ("e2e", "bleu4"),
)
SHARDS, STEPS, ROUNDS, ASSIGN_ROUNDS = 2, 20, 12, 2
ATC = {"assign_rounds": 2 * ASSIGN_ROUNDS, "assign_steps": STEPS // 2, "rounds": ROUNDS - ASSIGN_ROUNDS}
ATC |= {"assign_clusters": 3, "neighbours": 3, "num_contrast": 64, "contrast_length": 48}
METHODS = {"isolated": {"rounds": ROUNDS}, "fedavg": {"rounds": ROUNDS}, "atc": ATC}


def write_shards(data, output):
    """Cuts each training set into equal contiguous parts. Every client of a set is scored on the same dev rows."""
    clients = []
    for name, keys in SETS.items():
        (train,), (dev,) = ((data / name).glob(f"{split}.json*") for split in ("train", "dev"))
        text = train.read_text("utf-8")
        if keys["task"] == "span_qa":
            paragraphs = [paragraph for article in json.loads(text)["data"] for paragraph in article["paragraphs"]]
            rows = [json.dumps({"context": p["context"], **question}) for p in paragraphs for question in p["qas"]]
        else:
            rows = text.rstrip("\n").split("\n")
        size = len(rows) // SHARDS
        for number in range(SHARDS):
            folder = output / "shards" / f"{name}-{number}"
            write_text(folder / "train.jsonl", "\n".join(rows[number * size : (number + 1) * size]) + "\n")
            shutil.copyfile(dev, folder / dev.name)
            clients.append({"name": folder.name, "dataset_name_or_path": str(folder), **keys})
    return clients


def run(settings, clients, output):
    kept, work = (output / f"{settings['method']}-{settings['seed']}{suffix}" for suffix in (".json", ""))
    asked = {**settings, "clients": clients}
    if kept.exists() and (result := json.loads(kept.read_text()))["settings"] == asked:
        return result
    started, own = time.process_time(), {"output_dir": str(work), "overwrite_output_dir": True}
    with (output / f"{work.name}.log").open("w", buffering=1) as log, redirect_stdout(log):
        run_in_process(Federation.of({**settings, **own}, clients))
    result = json.loads((work / "all_results.json").read_text())
    write_json(kept, result := {**result, "settings": asked, "cpu_seconds": time.process_time() - started})
    for path in work.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
    return result


def score(result, name, metric):
    return 100 * statistics.mean(result["clients"][f"{name}-{number}"][f"eval_{metric}"] for number in range(SHARDS))


def table(results):
    lines = [["Method", *(f"{name} {metric}" for name, metric in SCORES), "MB from clients", "CPU s"]]
    lines.append(["---"] * len(lines[0]))
    for method, runs in results.items():
        cells = []
        for name, metric in SCORES:
            values = [score(result, name, metric) for result in runs]
            cells.append(f"{statistics.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})")
        sent = statistics.mean(sum(result["bytes_sent"].values()) for result in runs) / 1e6
        lines.append([method, *cells, f"{sent:,.0f}", f"{statistics.mean(x['cpu_seconds'] for x in runs):.0f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("output/federated-benchmark"))
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    args = parser.parse_args()
    clients, results = write_shards(args.data, args.output), {method: [] for method in METHODS}
    shared = {"model_name_or_path": args.model, "learning_rate": args.learning_rate, "threads": 1}
    shared |= {"local_steps": STEPS, "eval_rounds": ROUNDS}
    for seed in args.seeds:
        for method, keys in METHODS.items():
            results[method].append(
                result := run({**shared, **keys, "method": method, "seed": seed}, clients, args.output)
            )
            shown = ", ".join(f"{name} {metric} {score(result, name, metric):.1f}" for name, metric in SCORES)
            print(f"{method}, seed {seed}: {shown}; {result['cpu_seconds']:.0f} CPU s", flush=True)
    print(f"\nMean (least to most) over {len(args.seeds)} seeds, of the mean over a set's clients, in percent.\n")
    print(table(results))


if __name__ == "__main__":
    main()
