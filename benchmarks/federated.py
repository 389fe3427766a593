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

DATASETS = {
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
SHARDS = 2
STEPS = 20
ROUNDS = 12
ASSIGN_ROUNDS = 2
ATC = {
    "assign_rounds": 2 * ASSIGN_ROUNDS,
    "assign_steps": STEPS // 2,
    "rounds": ROUNDS - ASSIGN_ROUNDS,
    "assign_clusters": 3,
    "neighbours": 3,
    "num_contrast": 64,
    "contrast_length": 48,
}
METHODS = {"isolated": {"rounds": ROUNDS}, "fedavg": {"rounds": ROUNDS}, "atc": ATC}


def read_rows(path: Path, task: str) -> list[str]:
    """One line of JSON for each row. A SQuAD file gives a row for each question."""
    text = path.read_text("utf-8")
    if task != "span_qa":
        return text.rstrip("\n").split("\n")
    rows = []
    for article in json.loads(text)["data"]:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                rows.append(json.dumps({"context": paragraph["context"], **question}))
    return rows


def write_shards(data: Path, output: Path) -> list[dict]:
    """Cuts each training set into equal contiguous parts. Every client of a set is scored on the same dev rows."""
    clients = []
    for name, settings in DATASETS.items():
        (train_file,) = (data / name).glob("train.json*")
        (dev_file,) = (data / name).glob("dev.json*")
        rows = read_rows(train_file, settings["task"])
        shard_size = len(rows) // SHARDS
        for number in range(SHARDS):
            folder = output / "shards" / f"{name}-{number}"
            shard = rows[number * shard_size : (number + 1) * shard_size]
            write_text(folder / "train.jsonl", "\n".join(shard) + "\n")
            shutil.copyfile(dev_file, folder / dev_file.name)
            clients.append({"name": folder.name, "dataset_name_or_path": str(folder), **settings})
    return clients


def run(settings: dict, clients: list[dict], output: Path) -> dict:
    """The results of one method and seed: those of an earlier run, if it had the same settings."""
    name = f"{settings['method']}-{settings['seed']}"
    result_file = output / f"{name}.json"
    run_folder = output / name
    all_settings = {**settings, "clients": clients}
    if result_file.exists():
        result = json.loads(result_file.read_text())
        if result["settings"] == all_settings:
            return result

    start = time.process_time()
    run_settings = {**settings, "output_dir": str(run_folder), "overwrite_output_dir": True}
    with (output / f"{name}.log").open("w", buffering=1) as log, redirect_stdout(log):
        run_in_process(Federation.of(run_settings, clients))
    result = json.loads((run_folder / "all_results.json").read_text())
    result["settings"] = all_settings
    result["cpu_seconds"] = time.process_time() - start
    write_json(result_file, result)

    for path in run_folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
    return result


def score(result: dict, name: str, metric: str) -> float:
    """The mean over the clients of a data set, in percent."""
    return 100 * statistics.mean(result["clients"][f"{name}-{number}"][f"eval_{metric}"] for number in range(SHARDS))


def table(results: dict[str, list[dict]]) -> str:
    header = ["Method", *(f"{name} {metric}" for name, metric in SCORES), "MB from clients", "CPU s"]
    lines = [header, ["---"] * len(header)]
    for method, runs in results.items():
        cells = []
        for name, metric in SCORES:
            values = [score(result, name, metric) for result in runs]
            cells.append(f"{statistics.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})")
        megabytes_sent = statistics.mean(sum(result["bytes_sent"].values()) for result in runs) / 1e6
        cpu_seconds = statistics.mean(result["cpu_seconds"] for result in runs)
        lines.append([method, *cells, f"{megabytes_sent:,.0f}", f"{cpu_seconds:.0f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("output/federated-benchmark"))
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    args = parser.parse_args()

    clients = write_shards(args.data, args.output)
    shared_settings = {
        "model_name_or_path": args.model,
        "learning_rate": args.learning_rate,
        "threads": 1,
        "local_steps": STEPS,
        "eval_rounds": ROUNDS,
    }
    results = {method: [] for method in METHODS}
    for seed in args.seeds:
        for method, method_settings in METHODS.items():
            settings = {**shared_settings, **method_settings, "method": method, "seed": seed}
            result = run(settings, clients, args.output)
            results[method].append(result)
            scores = ", ".join(f"{name} {metric} {score(result, name, metric):.1f}" for name, metric in SCORES)
            print(f"{method}, seed {seed}: {scores}; {result['cpu_seconds']:.0f} CPU s", flush=True)
    print(f"\nMean (least to most) over {len(args.seeds)} seeds, of the mean over a set's clients, in percent.\n")
    print(table(results))


if __name__ == "__main__":
    main()
