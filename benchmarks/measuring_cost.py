"""What it costs a step to be timed, which must be under 1% with a real model's layers.

python benchmarks/measuring_cost.py
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import wraps
from pathlib import Path

from paddle_trainers.bench.launch.builtin import write_builtin_job
from paddle_trainers.cli.main import main as paddle_trainers

# The layers of SmolLM2-135M, a small model of the kind that people do fine-tune.
REAL_SIZE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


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


def train(*arguments: str) -> int:
    durations = time_the_measuring()
    status = paddle_trainers(["finetune", *arguments])
    print(sum(durations))
    return status


def measuring_share(label: str, config: Path, *flags: str) -> float:
    """Of a step. Printing the step line counts as measuring."""
    log = config.with_name("measuring.log")
    with log.open("w") as output:
        subprocess.run([sys.executable, __file__, "train", config, *flags], check=True, stdout=output)
    record = json.loads((config.parent / "output/benchmark.json").read_text())
    seconds = float(log.read_text().split()[-1]) / len(record["steps"]["step"])
    share = seconds / record["step_seconds"]
    print(
        f"{label}: a step takes {record['step_seconds'] * 1000:.0f} ms, measuring {seconds * 1000:.2f} ms ({share:.2%})"
    )
    return share


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        config = write_builtin_job(Path(scratch))
        measuring_share("built-in job", config)
        model_config = Path(json.loads(config.read_text())["model_name_or_path"]) / "config.json"
        model_config.write_text(json.dumps(json.loads(model_config.read_text()) | REAL_SIZE))
        return 0 if measuring_share("real size", config, "--max_steps", "8") < 0.01 else 1


if __name__ == "__main__":
    sys.exit(train(*sys.argv[2:]) if sys.argv[1:2] == ["train"] else main())
