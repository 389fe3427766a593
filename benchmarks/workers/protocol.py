"""What the workers share: a spec comes as a JSON file, and the result goes out as the last line."""

import json
import re
import sys
import time
from pathlib import Path

SPEC = json.loads(Path(sys.argv[1]).read_text())
LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# The same for every trainer.
TRAINING = {"learning_rate": 1e-4, "logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def peak_mb():
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def finish(**result):
    print("\n" + json.dumps({"peak_mb": peak_mb(), **result}))


def time_preferences(train, evaluate, earlier_seconds=0.0):
    """The time and the memory are those of `train`. `evaluate` returns either library's metrics of the dev pairs."""
    start = time.perf_counter()
    train()
    result = {"seconds": earlier_seconds + time.perf_counter() - start, "peak_mb": peak_mb()}
    metrics = evaluate()
    finish(**result, accuracy=metrics["eval_rewards/accuracies"], margin=metrics["eval_rewards/margins"])


def stopwatch(callback_class):
    """A callback of either library that notes the wall clock at each step's end."""

    class Stopwatch(callback_class):
        def __init__(self):
            self.step_ends = []
            self.losses = []

        def on_step_end(self, *args, **kwargs):
            self.step_ends.append(time.perf_counter())

        def on_log(self, args, state, control, logs=None, **kwargs):
            if "loss" in logs:
                self.losses.append(logs["loss"])

        def result(self):
            seconds = self.step_ends[-1] - self.step_ends[SPEC["untimed"] - 1]
            return {"seconds": seconds, "first_loss": self.losses[0]}

    return Stopwatch()


def padded(rows, pad_id, left=False):
    width = max(len(row) for row in rows)
    padded_rows = []
    for row in rows:
        padding = [pad_id] * (width - len(row))
        padded_rows.append(padding + row if left else row + padding)
    return padded_rows


def time_decoding(generate, eos_id):
    """`generate(prompts, new_tokens)` returns each prompt's new ids, perhaps padded after its end."""
    prompts = SPEC["prompts"]
    batch_size = SPEC["batch"]
    generate(prompts[:batch_size], 2)  # warm-up

    start = time.perf_counter()
    rows = []
    for first in range(0, len(prompts), batch_size):
        rows.extend(generate(prompts[first : first + batch_size], SPEC["new_tokens"]))
    seconds = time.perf_counter() - start

    outputs = [row[: row.index(eos_id) + 1] if eos_id in row else row for row in rows]
    finish(seconds=seconds, outputs=outputs)
