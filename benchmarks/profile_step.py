"""Where the time of a training step on SmolLM2-135M goes: each kernel, and everything else.

python benchmarks/profile_step.py [--shapes] [--KEY VALUE ...]

Other flags are settings of the job, such as `--lora`. With `--shapes`, matrix products are listed by their shape.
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

UNTIMED = 2
SETTINGS = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M", "prompt_template": "{src}\n", "do_train": True}
SETTINGS |= {"dataset_name_or_path": Path(__file__).parents[1] / "llm/data/e2e", "max_steps": 12}
SETTINGS |= {"per_device_train_batch_size": 8, "benchmark": True, "disable_tqdm": True}


class KernelClock(TrainerCallback):
    def __init__(self, shapes: bool) -> None:
        self.shapes, self.seconds, self.flops = shapes, Counter(), Counter()
        native.functions().update({name: self.timed(name, kernel) for name, kernel in native.functions().items()})

    def timed(self, name, kernel):
        def run(*arguments):
            start = time.perf_counter()
            kernel(*arguments)
            seconds, label = time.perf_counter() - start, name
            if name == "matmul":
                (m, n, k), flipped = arguments[:3], (arguments[5], arguments[8])
                label = "matmul, LoRA's" if min(m, n, k) <= 16 else name
                if self.shapes:  # T stands for the tokens, and ' for a transposed factor
                    label = f"[{m}, T]' [T, {n}]" if flipped[0] else f"[T, {k}] [{k}, {n}]" + "'" * flipped[1]
                self.flops[label] += 2 * m * n * k
            self.seconds[label] += seconds

        return run

    def on_step_end(self, args, state, control, **named):
        if state.global_step == UNTIMED:
            self.seconds.clear()
            self.flops.clear()


def main() -> None:
    own = [word for word in sys.argv[1:] if word != "--shapes"]
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--{key}={value}" for key, value in {**SETTINGS, "output_dir": scratch}.items()]
        trainer = build_job(parse([*flags, *own])).trainer
        trainer.add_callback(clock := KernelClock("--shapes" in sys.argv))
        trainer.train()
    steps = trainer.state.global_step - UNTIMED
    total = trainer.benchmark.record["step_seconds"] * steps
    clock.seconds["Python and Paddle"] = total - clock.seconds.total()
    print("\n| Work | ms a step | Share | GFLOP/s |\n|---|---|---|---|")
    for name, seconds in clock.seconds.most_common():
        rate = f"{clock.flops[name] / seconds / 1e9:.0f}" if name in clock.flops else ""
        print(f"| {name} | {seconds / steps * 1e3:.1f} | {seconds / total:.1%} | {rate} |")


if __name__ == "__main__":
    main()
