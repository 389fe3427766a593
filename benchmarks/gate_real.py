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
    def slow(*arguments, **named):
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass
        return original(*arguments, **named)

    setattr(owner, name, slow)


def time_the_measuring() -> list[float]:
    """Returns a list that collects the seconds of each call of the benchmark's hooks and clock while steps run."""
    from paddle_trainers.callbacks.benchmark import BenchmarkCallback
    from paddle_trainers.timing import StepClock

    spent, inside = [], []

    def timed(original):
        @wraps(original)
        def call(*arguments, **named):
            inside.append(time.perf_counter())
            result = original(*arguments, **named)
            start = inside.pop()
            if not inside:
                spent.append(time.perf_counter() - start)
            return result

        return call

    hooks = [name for name in vars(BenchmarkCallback) if name.startswith("on_") and "train" not in name]
    for owner, names in ((BenchmarkCallback, hooks), (StepClock, ("restart", "switch"))):
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))
    return spent


def train(case: str, seconds: str, *arguments: str) -> int:
    """One run, in a process of its own, with the case's fault."""
    from paddle_trainers.data.batching.batches import Collator
    from paddle_trainers.optim.adamw import FusedAdamW

    if case == "slow-reader":
        slow_down(Collator, "__call__", float(seconds))
    if case == "slow-optimizer":
        slow_down(FusedAdamW, "step", float(seconds))
    spent = time_the_measuring() if case == "overhead" else None
    status = paddle_trainers(["finetune", *arguments, *(["--fast_path", "false"] if case == "stock-path" else [])])
    if spent:
        print(sum(spent))
    return status


def command(case: str, seconds: float, config: Path) -> list[str]:
    return [sys.executable, __file__, "train", case, str(seconds), str(config)]


def measure_overhead(label: str, config: Path, *flags: str) -> tuple[float, float]:
    """Seconds per step: in all, and in the measuring, which includes printing the step line."""
    log = config.with_name("overhead.log")
    with log.open("w") as output:
        subprocess.run([*command("overhead", 0, config), *flags], check=True, stdout=output)
    record = json.loads((config.parent / "output/benchmark.json").read_text())
    step, measuring = record["step_seconds"], float(log.read_text().split()[-1]) / len(record["steps"]["step"])
    print(f"{label}: a step takes {step * 1000:.0f} ms, measuring {measuring * 1000:.2f} ms ({measuring / step:.2%})")
    return step, measuring


def measuring_is_cheap(folder: Path) -> bool:
    config = write_builtin_job(folder)
    model = Path(json.loads(config.read_text())["model_name_or_path"]) / "config.json"
    model.write_text(json.dumps(json.loads(model.read_text()) | REAL_SIZE))
    step, measuring = measure_overhead("real size", config, "--max_steps", "8")
    return measuring < 0.01 * step


def judge(case: str, wasted: float, config: Path, output: Path, max_runs: int) -> bool:
    base, candidate = (shlex.join(command(name, wasted, config)) for name in ("base", case))
    flags = ["--base", base, "--candidate", candidate, "--max-runs", str(max_runs), "--output", str(output)]
    done = subprocess.run([sys.executable, "-m", "paddle_trainers", "bench", "ab", *flags], stdout=subprocess.DEVNULL)
    if done.returncode == 2:
        return False
    stored = json.loads((output / "comparison.json").read_text())
    speed, moved = stored["findings"][0], stored["moved_phases"]
    interval = f"{speed['ratio']:.3f} ({speed['low']:.3f} to {speed['high']:.3f})"
    print(
        f"| {case} | {done.returncode} | {len(stored['runs']['base'])} | {interval} | {', '.join(moved)} |", flush=True
    )
    if not CASES[case]:
        return done.returncode != 1
    return speed["status"] == "regression" and set(moved) <= CASES[case]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}, overhead; by default all")
    parser.add_argument("--max-runs", type=int, default=5)
    parser.add_argument("--output", type=Path, help="keep each comparison's results here")
    options = parser.parse_args()
    if unknown := set(options.cases) - {*CASES, "overhead"}:
        parser.error(f"there is no case {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        config = write_builtin_job(Path(scratch))
        step, _ = measure_overhead("built-in job", config)
        chosen = options.cases or [*CASES, "overhead"]
        missed = ["overhead"] if "overhead" in chosen and not measuring_is_cheap(Path(scratch) / "large") else []
        print(
            "| Case | Exit status | Pairs | Ratio of step times | Phases named |\n|---|---:|---:|---|---|", flush=True
        )
        for case in (case for case in CASES if case in chosen):
            output = (options.output or Path(scratch)) / case
            missed += [] if judge(case, WASTED_SHARE * step, config, output, options.max_runs) else [case]
    if missed:
        print(f"Goals missed: {', '.join(missed)}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(train(*sys.argv[2:]) if sys.argv[1:2] == ["train"] else main())
