"""metrics.jsonl, and one printed line for each evaluation."""

import json
import math
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from paddle_trainers.bench.records.outputs import read_json_lines
from paddle_trainers.console import is_first_rank, say
from paddle_trainers.run_files import LOG_FILE
from paddle_trainers.storage import write_text, writing

_TIMING_SUFFIXES = ("_runtime", "_samples_per_second", "_steps_per_second")


def scores_of(logs: Mapping[str, object]) -> dict[str, float]:
    """An evaluation's results, without its timings."""
    return {name: value for name, value in _numbers_of(logs).items() if not name.endswith(_TIMING_SUFFIXES)}


class RunLog(TrainerCallback):
    """Appends a line to `path` for each log. A checkpoint stores `lines`, and a resumed run passes it to `keep`."""

    def __init__(self, folder: Callable[[], Path]) -> None:
        self._folder = folder
        self.lines = 0
        self._known: list[tuple[object, dict[str, float]]] = []  # steps and scores that are not logged again

    @property
    def path(self) -> Path:
        return self._folder() / LOG_FILE

    def events(self) -> list[dict[str, float]]:
        return list(read_json_lines(self.path))

    def keep(self, lines: int, source: Path | None = None) -> None:
        """Drops what was logged after the checkpoint that the run goes on from. `source` is its log, if not `path`."""
        if is_first_rank():
            kept = _whole_lines(source or self.path)[:lines]
            write_text(self.path, "".join(f"{line}\n" for line in kept))
            self.lines = len(kept)

    def skip_repeats(self) -> None:
        """From now on, an evaluation that the log already has adds no line."""
        self._known = [(event.get("step"), _scores_in(event)) for event in self.events()]

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float] | None = None,
        **kwargs: object,
    ) -> None:
        if logs is None or not is_first_rank():
            return
        if "train_runtime" in logs:  # the summary at the end of training
            return
        event: dict[str, float | None] = {"step": state.global_step, "epoch": state.epoch or 0}
        for name, value in _numbers_of(logs).items():
            if name != "global_step":
                event[name] = value if math.isfinite(value) else None
        if (state.global_step, _scores_in(event)) not in self._known:
            with writing(self.path), self.path.open("a", encoding="utf-8") as stream:
                stream.write(json.dumps(event) + "\n")
            self.lines += 1

        is_evaluation = "loss" not in logs
        if is_evaluation:
            # No colons, which would make a log parser take this for a step.
            scores = ", ".join(f"{name} = {value:.6g}" for name, value in scores_of(logs).items())
            if scores:  # rows without labels have none
                say(f"step {state.global_step}, {scores}")


def _whole_lines(path: Path) -> list[str]:
    """A killed run may have left part of one."""
    if not path.exists():
        return []
    return path.read_text("utf-8", errors="replace").split("\n")[:-1]


def _scores_in(event: Mapping[str, object]) -> dict[str, float]:
    return {name: value for name, value in scores_of(event).items() if name not in ("step", "epoch")}


def _numbers_of(logs: Mapping[str, object]) -> dict[str, float]:
    numbers = {name: float(value) for name, value in logs.items() if isinstance(value, Real)}
    numbers.pop("progress_or_epoch", None)  # PaddleNLP's name for the epoch
    return numbers
