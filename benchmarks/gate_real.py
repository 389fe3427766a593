"""The gate on real runs of the built-in Llama job, and what measuring costs.

    python benchmarks/gate_real.py [CASE ...] [--max-runs 5] [--output DIR]

Unchanged code must raise no alarm. A reader and an optimizer that each waste half a step, and the stock path,
must be caught and attributed. Measuring must cost under 1% of a real model's step. Exits with 1 if a goal is missed.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from functools import wraps
from pathlib import Path

from paddle_trainers.bench.launch.builtin import write_builtin_job
from paddle_trainers.cli.main import main as paddle_trainers

# Each case, and the phases that a correct verdict may name; none where it must raise no alarm.
CASES = {
    **{f"unchanged-{number}": set() for number in range(1, 6)},
    "slow-reader": {"reader"},
    "slow-optimizer": {"optimizer"},
    "stock-path": {"forward", "backward"},
}
WASTED_SHARE = 0.5
# The layers of SmolLM2-135M, a small model of the kind that people do fine-tune.
REAL_SIZE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def slow_down(owner: type, name: str, seconds: float) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def slow(*args, **kwargs):
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass
        return original(*args, **kwargs)

    setattr(owner, name, slow)


def time_the_measuring() -> list[float]:
    """Returns a list that collects the seconds of each call of the benchmark's hooks and clock while steps run."""
    from paddle_trainers.callbacks.benchmark import BenchmarkCallback
    from paddle_trainers.timing import StepClock

    durations = []
    open_calls = []  # their start times; only the outermost call is counted

    def timed(original):
        @wraps(original)
        def call(*args, **kwargs):
            open_calls.append(time.perf_counter())
            result = original(*args, **kwargs)
            start = open_calls.pop()
            if not open_calls:
                durations.append(time.perf_counter() - start)
            return result

        return call

    hooks = [name for name in vars(BenchmarkCallback) if name.startswith("on_") and "train" not in name]
    for name in hooks:
        setattr(BenchmarkCallback, name, timed(getattr(BenchmarkCallback, name)))
    StepClock.restart = timed(StepClock.restart)
    StepClock.switch = timed(StepClock.switch)
    return durations


def train(case: str, seconds: str, *arguments: str) -> int:
    """One run, in a process of its own, with the case's fault."""
    from paddle_trainers.data.batching.batches import Collator
    from paddle_trainers.optim.adamw import FusedAdamW

    if case == "slow-reader":
        slow_down(Collator, "__call__", float(seconds))
    if case == "slow-optimizer":
        slow_down(FusedAdamW, "step", float(seconds))
    if case == "stock-path":
        arguments = (*arguments, "--fast_path", "false")
    measuring_durations = time_the_measuring() if case == "overhead" else None
    status = paddle_trainers(["finetune", *arguments])
    if measuring_durations:
        print(sum(measuring_durations))
    return status


def train_command(case: str, seconds: float, config: Path) -> list[str]:
    return [sys.executable, __file__, "train", case, str(seconds), str(config)]


def measure_overhead(label: str, config: Path, *flags: str) -> tuple[float, float]:
    """Seconds per step: in all, and in the measuring, which includes printing the step line."""
    log = config.with_name("overhead.log")
    with log.open("w") as output:
        subprocess.run([*train_command("overhead", 0, config), *flags], check=True, stdout=output)
    record = json.loads((config.parent / "output/benchmark.json").read_text())
    step_seconds = record["step_seconds"]
    measuring_seconds = float(log.read_text().split()[-1]) / len(record["steps"]["step"])
    print(
        f"{label}: a step takes {step_seconds * 1000:.0f} ms, "
        f"measuring {measuring_seconds * 1000:.2f} ms ({measuring_seconds / step_seconds:.2%})"
    )
    return step_seconds, measuring_seconds


def measuring_is_cheap(folder: Path) -> bool:
    config = write_builtin_job(folder)
    model_config = Path(json.loads(config.read_text())["model_name_or_path"]) / "config.json"
    model_config.write_text(json.dumps(json.loads(model_config.read_text()) | REAL_SIZE))
    step_seconds, measuring_seconds = measure_overhead("real size", config, "--max_steps", "8")
    return measuring_seconds < 0.01 * step_seconds


def gate_is_right(case: str, wasted_seconds: float, config: Path, output: Path, max_runs: int) -> bool:
    """Runs `bench ab` on the case, and prints its row of the table."""
    base = shlex.join(train_command("base", wasted_seconds, config))
    candidate = shlex.join(train_command(case, wasted_seconds, config))
    flags = ["--base", base, "--candidate", candidate, "--max-runs", str(max_runs), "--output", str(output)]
    command = [sys.executable, "-m", "paddle_trainers", "bench", "ab", *flags]
    status = subprocess.run(command, stdout=subprocess.DEVNULL).returncode
    if status == 2:
        return False

    comparison = json.loads((output / "comparison.json").read_text())
    speed = comparison["findings"][0]
    moved_phases = comparison["moved_phases"]
    pairs = len(comparison["runs"]["base"])
    interval = f"{speed['ratio']:.3f} ({speed['low']:.3f} to {speed['high']:.3f})"
    print(f"| {case} | {status} | {pairs} | {interval} | {', '.join(moved_phases)} |", flush=True)
    if not CASES[case]:
        return status != 1
    return speed["status"] == "regression" and set(moved_phases) <= CASES[case]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}, overhead; by default all")
    parser.add_argument("--max-runs", type=int, default=5)
    parser.add_argument("--output", type=Path, help="keep each comparison's results here")
    args = parser.parse_args()
    unknown = set(args.cases) - {*CASES, "overhead"}
    if unknown:
        parser.error(f"there is no case {unknown.pop()}")
    chosen = args.cases or [*CASES, "overhead"]

    missed = []
    with tempfile.TemporaryDirectory() as scratch:
        config = write_builtin_job(Path(scratch))
        step_seconds, _ = measure_overhead("built-in job", config)
        if "overhead" in chosen and not measuring_is_cheap(Path(scratch) / "large"):
            missed.append("overhead")
        print("| Case | Exit status | Pairs | Ratio of step times | Phases named |")
        print("|---|---:|---:|---|---|", flush=True)
        for case in CASES:
            if case not in chosen:
                continue
            output = (args.output or Path(scratch)) / case
            if not gate_is_right(case, WASTED_SHARE * step_seconds, config, output, args.max_runs):
                missed.append(case)
    if missed:
        print(f"Goals missed: {', '.join(missed)}")
    return 1 if missed else 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        sys.exit(train(*sys.argv[2:]))
    sys.exit(main())
