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


def finish(**result):
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print("\n" + json.dumps({**result, "peak_mb": peak}))


def stopwatch(base):
    """A callback of either library that notes the wall clock at each step's end."""

    class Stopwatch(base):
        def __init__(self):
            self.ends, self.losses = [], []

        def on_step_end(self, *arguments, **named):
            self.ends.append(time.perf_counter())

        def on_log(self, args, state, control, logs=None, **named):
            self.losses += [logs["loss"]] if "loss" in logs else []

        def result(self):
            return {"seconds": self.ends[-1] - self.ends[SPEC["untimed"] - 1], "first_loss": self.losses[0]}

    return Stopwatch()


def padded(rows, fill, left=False):
    gaps = [[fill] * (max(map(len, rows)) - len(row)) for row in rows]
    return [gap + row if left else row + gap for row, gap in zip(rows, gaps, strict=True)]


def time_decoding(write, eos):
    """`write(prompts, new_tokens)` returns each prompt's new ids, perhaps padded after its end."""
    prompts, size = SPEC["prompts"], SPEC["batch"]
    write(prompts[:size], 2)
    start = time.perf_counter()
    rows = [row for i in range(0, len(prompts), size) for row in write(prompts[i : i + size], SPEC["new_tokens"])]
    seconds = time.perf_counter() - start
    finish(seconds=seconds, outputs=[row[: row.index(eos) + 1] if eos in row else row for row in rows])
