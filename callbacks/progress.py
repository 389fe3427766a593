"""The training bar."""

from typing import Any

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import TrainerCallback

from paddle_trainers.console import progress


class TerminalProgress(TrainerCallback):
    def __init__(self, hidden: bool) -> None:
        self.hidden = hidden

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress("Training", state.max_steps, "step", initial=state.global_step, hidden=self.hidden)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.close()
