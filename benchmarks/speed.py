"""Our speed and memory beside those of TRL, transformers and llama.cpp, on the same rows and threads.

python benchmarks/speed.py --data DATA --peer-python .venv-peer/bin/python

DATA holds the folders e2e and scitldr. Every measurement is a fresh process, and each round runs every contender. A
contender is a worker's name, and then its options after plus signs.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from shutil import which
from typing import NamedTuple

from peer_environment import peer_environment
from workloads import LARGE, SMALL, Evaluation, OneRow, RandomLlama8B, Training

WORKERS = Path(__file__).parent / "workers"
# Of each group, the search keeps the fastest option, or none.
TRL_DECODING = [["mkl"], ["malloc"], ["autocast", "bf16_weights"]]
TRL_TRAINING = [["mkl"], ["malloc"], ["padding_free"], ["autocast", "bf16_weights"], ["compile"]]
PATIENCE = {"compile": 10}  # the search stops a run that takes this many times as long as the best; by default 1.5


class Work(NamedTuple):
    workload: Training | RandomLlama8B | Evaluation | OneRow
    ours: list[str]
    peer: str | None = None
    peer_options: Sequence[list[str]] = ()


WORKS = {
    "e2e-full": Work(Training(SMALL, "e2e", False, 2, 6), ["ours+bf16", "ours"], "trl", TRL_TRAINING),
    "e2e-lora": Work(Training(SMALL, "e2e", True, 2, 6), ["ours+bf16", "ours"], "trl", TRL_TRAINING),
    "scitldr-lora": Work(Training(SMALL, "scitldr", True, 1, 3), ["ours+bf16"], "trl", TRL_TRAINING),
    "1.7b-lora": Work(Training(LARGE, "e2e", True, 1, 2), ["ours+bf16", "ours+bf16+nf4"], "trl", TRL_TRAINING),
    "8b-qlora": Work(RandomLlama8B(), ["ours+bf16+nf4+recompute"]),
    "one-row": Work(OneRow(), ["ours", "ours+int8"], "llamacpp", [["flash"]]),
    "evaluation": Work(Evaluation(), ["ours+bf16", "ours"], "trl", TRL_DECODING),
}


class Bench(NamedTuple):
    spec: dict
    args: argparse.Namespace
    scratch: Path

    def measure(self, contender: str, timeout: float | None = None) -> dict:
        """A worker's result, with its `speed`: trained or generated tokens a second."""
        worker, *options = contender.split("+")
        own = {"options": options, "output": str(self.scratch / "output")}
        spec_file = self.scratch / "spec.json"
        spec_file.write_text(
            json.dumps({**self.spec, **own, "threads": self.args.threads, "llama_bench": self.args.llama_bench})
        )
        python = sys.executable if worker in ("ours", "paddlenlp") else self.args.peer_python
        command = [python, WORKERS / f"run_{worker}.py", spec_file]
        start = time.perf_counter()
        env = peer_environment(self.scratch, options)
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
        if done.returncode:
            raise SystemExit(f"{contender} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
        result = json.loads(done.stdout.splitlines()[-1])
        tokens = self.spec.get("tokens") or sum(map(len, result["outputs"]))
        result |= {"speed": tokens / result["seconds"], "wall_seconds": time.perf_counter() - start}
        speed = f"{result['speed']:.2f} {self.spec.get('unit', 'tokens')}/s"
        print(f"  {contender}: {speed}, {result['peak_mb']:.0f} MiB", file=sys.stderr, flush=True)
        return result

    def fastest(self, peer: str, groups: list[list[str]]) -> str:
        """Tries each option on top of the best of the earlier groups."""
        results = {peer: self.measure(peer)}
        best = peer
        for group in groups:
            for option in group:
                candidate = f"{best}+{option}"
                timeout = PATIENCE.get(option, 1.5) * results[best]["wall_seconds"]
                try:
                    results[candidate] = self.measure(candidate, timeout)
                except subprocess.TimeoutExpired:
                    print(f"  {candidate}: stopped after {timeout:.0f} s", file=sys.stderr, flush=True)
            best = max(results, key=lambda name: results[name]["speed"])
        return best


def choose_contenders(work: Work, bench: Bench) -> list[str]:
    args = bench.args
    if work.peer is None:
        return work.ours
    peer = args.trl if work.peer == "trl" and args.trl else work.peer
    untried = [
        group for group in work.peer_options if work.peer != "trl" or not args.trl or set(group) & set(args.tries)
    ]
    stock = ["paddlenlp"] if args.paddlenlp and work.peer == "trl" else []
    return [*work.ours, bench.fastest(peer, untried) if untried else peer, *stock]


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def describe_check(result: dict, ours: dict) -> str:
    """What shows that a contender did the same work as ours, and what ours says of itself."""
    facts = []
    if "outputs" in result:
        same = sum(output == our_output for output, our_output in zip(result["outputs"], ours["outputs"], strict=True))
        facts.append(f"{same} of {len(ours['outputs'])} texts equal ours")
    if "first_loss" in result:
        facts.append(f"first loss {result['first_loss']:.4f}")
    if "estimate_mb" in result:
        facts.append(f"estimated {result['estimate_mb']} MiB; {result['matmul_share']:.0%} of the product's rate")
    return "; ".join(facts)


def report(name: str, rounds: list[dict[str, dict]]) -> None:
    print(f"\n| {name} | tokens/s | the first is this many times as fast | peak MiB | check |\n|---|---|---|---|---|")
    first = next(iter(rounds[0]))
    for contender, result in rounds[0].items():
        speeds = [results[contender]["speed"] for results in rounds]
        ratios = [results[first]["speed"] / results[contender]["speed"] for results in rounds]
        memory = statistics.median(results[contender]["peak_mb"] for results in rounds)
        check = describe_check(result, rounds[0][first])
        print(f"| {contender} | {spread(speeds, 1)} | {spread(ratios, 2)} | {memory:.0f} | {check} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer-python", required=True, help="a Python with peer-requirements.txt")
    parser.add_argument(
        "--llama-bench", default=which("llama-bench"), help="llama.cpp's program; by default on the PATH"
    )
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--trl", help="TRL's options, such as trl+mkl; by default the fastest are searched")
    parser.add_argument("--tries", nargs="+", default=[], help="with --trl, still search the groups of these options")
    parser.add_argument("--paddlenlp", action="store_true", help="also run stock PaddleNLP")
    args = parser.parse_args()
    for name in args.works:
        work = WORKS[name]
        if not (args.data / work.workload.dataset).is_dir():
            print(f"\n{name} is left out: {args.data} has no {work.workload.dataset}.")
            continue
        if work.peer == "llamacpp" and not args.llama_bench:
            print(f"\n{name} is left out: install conda-forge's llama.cpp, or give --llama-bench.")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(work.workload.spec(args.data, Path(scratch)), args, Path(scratch))
            contenders = choose_contenders(work, bench)
            count = args.rounds if len(contenders) > 1 else 1
            report(name, [{contender: bench.measure(contender) for contender in contenders} for _ in range(count)])


if __name__ == "__main__":
    main()
