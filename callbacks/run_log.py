"""metrics.jsonl, and one printed line for each evaluation."""

import json
import math
from numbers import Real
from pathlib import Path
from typing import Any

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import TrainerCallback

from paddle_trainers.console import is_first_rank, say
from paddle_trainers.storage import write_text, writing

_TIMINGS = ("_runtime", "_samples_per_second", "_steps_per_second")


def scores_of(logs: dict[str, Any]) -> dict[str, float]:
    """An evaluation's results, without its timings."""
    numbers = {name: value for name, value in logs.items() if isinstance(value, Real) and name != "progress_or_epoch"}
    return {name: float(value) for name, value in numbers.items() if not name.endswith(_TIMINGS)}


class RunLog(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path, self.lines = path, 0

    def read(self) -> list[str]:
        """The whole lines; a killed run may have left part of one."""
        return self.path.read_text("utf-8", errors="replace").split("\n")[:-1] if self.path.exists() else []

    def keep(self, lines: int) -> None:
        """Drops what was logged after the checkpoint that the run goes on from."""
        if is_first_rank():
            kept = self.read()[:lines]
            write_text(self.path, "".join(f"{line}\n" for line in kept))
            self.lines = len(kept)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if not is_first_rank() or "train_runtime" in logs:
            return
        event: dict[str, Any] = {"step": state.global_step, "epoch": state.epoch or 0}
        for name, value in logs.items():
            if isinstance(value, Real) and name not in ("global_step", "progress_or_epoch"):
                event[name] = float(value) if math.isfinite(value) else None
        with writing(self.path), self.path.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(event) + "\n")
        self.lines += 1
        if "loss" not in logs:  # no colons, which would make a log parser take this for a step
            say(f"step {state.global_step}, " + ", ".join(f"{k} = {v:.6g}" for k, v in scores_of(logs).items()))
