"""Time and memory of preparing a large training file, on a first start and on a second.

python benchmarks/data_preparation.py --rows 100000 1000000
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paddle_trainers.config.data import DataSettings
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.models.hub import model_folder

SAMPLE = Path(__file__).parents[1] / "llm/data/e2e/train.json"


def write_rows(sample: Path, path: Path, count: int) -> None:
    """The sample's rows over and over, each prompt numbered so that no two rows are the same."""
    rows = [json.loads(line) for line in sample.read_text("utf-8").splitlines()]
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            row = rows[number % len(rows)]
            file.write(json.dumps({"src": f"{row['src']}, id[{number}]", "tgt": row["tgt"]}) + "\n")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(model: str, path: str) -> None:
    """One start. The idle process has its imports and the tokenizer."""
    tokenizer = TextTokenizer.from_folder(model_folder(model, weights=False))
    idle_megabytes = peak_megabytes()
    start = time.perf_counter()
    dataset = prepare(DataSettings(dataset_name_or_path=path), tokenizer, ["train"], seed=0, generation=False)["train"]
    seconds = time.perf_counter() - start
    result = {
        "rows": len(dataset),
        "tokens": len(dataset.store.column("tokens")),
        "seconds": seconds,
        "megabytes": peak_megabytes() - idle_megabytes,
    }
    print(json.dumps(result))


def measure_in_new_process(model: str, path: Path, cache: Path) -> dict:
    command = [sys.executable, __file__, "--model", model, "--measure", str(path)]
    output = subprocess.check_output(command, env={**os.environ, "PADDLE_TRAINERS_CACHE": str(cache)})
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--sample", type=Path, default=SAMPLE, help="JSON Lines of src and tgt to repeat")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.model, args.measure)
        return

    print("| Rows | Tokens | First start | Memory above idle | Second start | Cache |\n|---|---|---|---|---|---|")
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "train.jsonl")
            cache = Path(folder, "cache")
            write_rows(args.sample, path, count)
            first = measure_in_new_process(args.model, path, cache)
            second = measure_in_new_process(args.model, path, cache)
            cache_megabytes = sum(file.stat().st_size for file in cache.rglob("*")) / 2**20
            print(
                f"| {first['rows']:,} | {first['tokens']:,} | {first['seconds']:.1f} s | {first['megabytes']:.0f} MiB "
                f"| {second['seconds']:.1f} s | {cache_megabytes:.0f} MiB |"
            )


if __name__ == "__main__":
    main()
