"""The training bar."""

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from paddle_trainers.console import progress


class TerminalProgress(TrainerCallback):
    """Counts optimizer steps, from where a resumed run begins."""

    def __init__(self, hidden: bool) -> None:
        self.hidden = hidden

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.bar = progress("Training", state.max_steps, "step", initial=state.global_step, hidden=self.hidden)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.bar.update()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.bar.close()
