"""How often `bench ab`, with its defaults, is right about real runs.

    python benchmarks/gate_real.py [CASE ...] [--loaded] [--trials 10] [--config FILE] [--ranks N] [--output DIR]

The job is the built-in one, unless a config is named. With `--loaded`, another process takes one core in random
bursts. Exits with 1 unless nine in ten of each case get the right verdict, and none gets the opposite one.
"""

import argparse
import json
import multiprocessing
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from paddle_trainers.bench.launch.builtin import write_builtin_job
from paddle_trainers.cli.main import main as paddle_trainers

SLOWDOWNS = {"unchanged": 0.0, "10%": 0.1, "twofold": 1.0}
BURST_SECONDS = (0.1, 2.0)  # the shortest and the longest, of work and of rest


class Trial(NamedTuple):
    verdict: str
    pairs: int
    ratio: float
    seconds: float


def spin(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def load_in_bursts() -> None:
    draw = random.Random(0)
    while True:
        spin(draw.uniform(*BURST_SECONDS))
        time.sleep(draw.uniform(*BURST_SECONDS))


def train(slowdown: str, *arguments: str) -> int:
    """One run, whose optimizer wastes that share of each step's time, however busy the machine is."""
    from paddle_trainers.callbacks.benchmark import BenchmarkCallback

    original = BenchmarkCallback.on_optimizer_end

    def on_optimizer_end(callback, *args, **kwargs):
        spin(float(slowdown) * sum(callback.clock.read().values()))
        original(callback, *args, **kwargs)

    BenchmarkCallback.on_optimizer_end = on_optimizer_end
    return paddle_trainers(["finetune", *arguments])


def train_command(slowdown: float, config: Path, ranks: int) -> str:
    launcher = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", str(ranks)]
    script = [__file__, "train", str(slowdown), str(config), "--benchmark=true"]
    return shlex.join([sys.executable, *(launcher if ranks > 1 else []), *script])


def compare(base: str, candidate: str, output: Path) -> Trial:
    flags = ["--base", base, "--candidate", candidate, "--output", output]
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "paddle_trainers", "bench", "ab", *flags], stdout=subprocess.DEVNULL)
    seconds = time.monotonic() - start
    comparison = json.loads((output / "comparison.json").read_text())
    trial = Trial(comparison["verdict"], len(comparison["runs"]["base"]), comparison["findings"][0]["ratio"], seconds)
    print(f"  {output.name}: {trial.verdict}, {trial.ratio:.3f}, {seconds:.0f} s; {comparison['evidence']}", flush=True)
    return trial


def report(case: str, trials: list[Trial]) -> bool:
    """Prints the case's row, and returns whether the gate met its goal."""
    verdicts, pairs, ratios, seconds = zip(*trials, strict=True)
    counts = [verdicts.count(verdict) for verdict in ("pass", "regression", "unclear")]
    medians = f"{statistics.median(pairs):.0f} | {statistics.median(seconds):.0f} s"
    print(f"| {case} | {' | '.join(map(str, counts))} | {min(ratios):.3f} to {max(ratios):.3f} | {medians} |")
    right, wrong = counts[1::-1] if SLOWDOWNS[case] else counts[:2]
    return right >= 0.9 * len(trials) and not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="unchanged, 10%% or twofold; by default the first two")
    parser.add_argument("--loaded", action="store_true")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--output", type=Path, help="keep each comparison's results here")
    args = parser.parse_args()
    if not set(args.cases) <= set(SLOWDOWNS):
        parser.error(f"the cases are {', '.join(SLOWDOWNS)}")
    if args.loaded:
        multiprocessing.Process(target=load_in_bursts, daemon=True).start()

    trials: dict[str, list[Trial]] = {case: [] for case in args.cases or ["unchanged", "10%"]}
    with tempfile.TemporaryDirectory() as scratch:
        config = args.config or write_builtin_job(Path(scratch))
        base = train_command(0.0, config, args.ranks)
        for number in range(1, args.trials + 1):
            for case, finished in trials.items():
                output = (args.output or Path(scratch)) / f"{case}-{number}"
                finished.append(compare(base, train_command(SLOWDOWNS[case], config, args.ranks), output))
    print("| Candidate | Pass | Regression | Too noisy | Ratios | Median pairs | Median time |")
    print("|---|---:|---:|---:|---|---:|---:|")
    goals_met = [report(case, finished) for case, finished in trials.items()]
    return 0 if all(goals_met) else 1


if __name__ == "__main__":
    sys.exit(train(*sys.argv[2:]) if sys.argv[1:2] == ["train"] else main())
