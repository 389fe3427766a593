"""What BenchmarkCallback reads from a trainer. Trainers import the callbacks, so the callbacks cannot import them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import TrainerCallback

from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.totals import Totals


class BenchmarkedTrainer(Protocol):
    @property
    def settings(self) -> TrainerSettings: ...

    @property
    def outputs_folder(self) -> Path: ...

    @property
    def threads(self) -> int: ...

    @property
    def amp_dtype(self) -> str:
        """Read only under fp16 or bf16."""

    @property
    def has_perplexity(self) -> bool:
        """Whether the loss is a language model's."""

    @property
    def step_totals(self) -> Totals:
        """The counts and sums of the step that just ended, over all ranks."""

    @property
    def step_rate(self) -> float:
        """That step's learning rate."""

    @property
    def step_norm(self) -> float | None:
        """That step's gradient norm, if it was computed."""

    def identity(self) -> Mapping[str, object]:
        """What must be equal for two runs to do the same work."""

    def config(self) -> Mapping[str, object]:
        """Every setting of the run."""

    def add_callback(self, callback: TrainerCallback) -> None: ...
