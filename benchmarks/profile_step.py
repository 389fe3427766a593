"""Where the time of a training step on SmolLM2-135M goes: each kernel, and everything else.

python benchmarks/profile_step.py [--KEY VALUE ...]

Other flags are settings of the job, such as `--lora`.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from paddle_trainers.cli.finetune import parse
from paddle_trainers.jobs.build import build_job
from paddle_trainers.kernels import native

# isort: split
from paddlenlp.trainer import TrainerCallback

UNTIMED_STEPS = 2
SETTINGS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M",
    "prompt_template": "{src}\n",
    "do_train": True,
    "dataset_name_or_path": Path(__file__).parents[1] / "llm/data/e2e",
    "max_steps": 12,
    "per_device_train_batch_size": 8,
    "benchmark": True,
    "disable_tqdm": True,
}


class KernelClock(TrainerCallback):
    """Wraps every native kernel, and adds up the seconds and FLOPs of the timed steps."""

    def __init__(self) -> None:
        self.seconds = Counter()
        self.flops = Counter()
        kernels = native.functions()
        kernels.update({name: self.timed(name, kernel) for name, kernel in kernels.items()})
        native.observers.append(lambda name, flops: self.flops.update({name: flops}))

    def timed(self, name, kernel):
        def run(*arguments):
            start = time.perf_counter()
            kernel(*arguments)
            self.seconds[name] += time.perf_counter() - start

        return run

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == UNTIMED_STEPS:
            self.seconds.clear()
            self.flops.clear()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--{key}={value}" for key, value in {**SETTINGS, "output_dir": scratch}.items()]
        trainer = build_job(parse([*flags, *sys.argv[1:]])).trainer
        clock = KernelClock()
        trainer.add_callback(clock)
        trainer.train()
    steps = trainer.state.global_step - UNTIMED_STEPS
    total_seconds = trainer.benchmark.record["step_seconds"] * steps
    clock.seconds["Python and Paddle"] = total_seconds - clock.seconds.total()
    print("\n| Work | ms a step | Share | GFLOP/s |\n|---|---|---|---|")
    for name, seconds in clock.seconds.most_common():
        rate = f"{clock.flops[name] / seconds / 1e9:.0f}" if clock.flops[name] else ""
        print(f"| {name} | {seconds / steps * 1e3:.1f} | {seconds / total_seconds:.1%} | {rate} |")


if __name__ == "__main__":
    main()
