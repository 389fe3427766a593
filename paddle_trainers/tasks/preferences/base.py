"""What DPO and KTO share: a loss on the log-probabilities of whole answers, measured against a reference."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from paddle_trainers.config.keys import Effect, keys_with, own_keys
from paddle_trainers.config.preferences import PreferenceSettings, loss_name, refuse_lockstep_modes
from paddle_trainers.config.task_names import refuse_keys_of_other_tasks
from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.data.batching.answers import AnswerRow, answer_rows
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Batch, check_ids, check_length
from paddle_trainers.data.batching.loaders import Dataset, is_stream
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.config import context_length
from paddle_trainers.models.families import family_of
from paddle_trainers.runners import answers, causal_lm
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.tasks.base import Task, TaskContext
from paddle_trainers.tasks.preferences.reference import Reference
from paddle_trainers.totals import Totals


class PreferenceTask(Task):
    """The loss is averaged over a step's rows."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self._check_context()
        self.loss_type = loss_name(self.name, TaskSettings.for_task(context.args, self.name).loss_type)
        self.preferences = PreferenceSettings.copy_of(context.args)
        self.preferences.check_for_loss(self.loss_type, self.settings.label_smoothing)
        self.uses_reference = self.preferences.uses_reference(self.loss_type)
        self.reference = Reference(context.model, self.checked_rows, self.log_probs)
        config = getattr(context.model, "config", None)
        self.vocab_size = getattr(config, "vocab_size", None)
        self.max_positions = context_length(vars(config)) if config else None

    def _check_context(self) -> None:
        asked = getattr(self.args, "task", self.name)
        if asked not in (self.name, "causal_lm"):
            raise UserError(f"The arguments have task={asked}, and this trainer is for task={self.name}. Change one.")
        refuse_keys_of_other_tasks(self.args, own_keys(PreferenceSettings), self.name)
        refuse_lockstep_modes(self.args, self.name)
        if isinstance(self.model, TaskModel) or family_of(getattr(self.model, "config", None)).is_encoder_decoder:
            raise UserError(f"task={self.name} tunes causal language models, and this is none. Choose another model.")
        if self.context.custom_loss:
            raise UserError(f"task={self.name} has its own loss, so it takes no criterion or compute_loss. Remove it.")

    @abstractmethod
    def train_on(self, batch: Batch, options: ForwardOptions) -> Totals:
        """`run_batch`, for a batch that has rows."""

    def usable_dataset(self, dataset: Dataset, purpose: str) -> Dataset:
        if self.uses_reference and is_stream(dataset):
            raise UserError(
                f"The reference scores the rows for {purpose} beforehand, so they need a length and an index. Pass a "
                "list, or another dataset that has them."
            )
        return dataset

    def before_weights_change(self, training: Iterable[Batch], evaluation: Iterable[Batch], saved: Path | None) -> None:
        if not self.uses_reference:
            return
        if saved is not None:
            self.reference.load(saved)
        self.reference.complete(training, "training")
        self.reference.complete(evaluation, "evaluation")
        self.reference.leave_starting_weights()

    def begin_evaluation(self, batches: Iterable[Batch]) -> None:
        if self.uses_reference:
            self.reference.complete(batches, "evaluation")

    def identity(self) -> dict[str, object]:
        keys = keys_with(PreferenceSettings, Effect.REFUSES_RESUME).values()
        own = {each.name: getattr(self.preferences, each.name) for each in keys if each.serves_task(self.name)}
        return {"task": self.name, "loss_type": self.loss_type, **own}

    def set_generation(self, generates: bool) -> None:
        if generates:
            raise UserError(f"task={self.name} generates no text as it evaluates. Use paddle-trainers generate.")

    def save_state(self, folder: Path) -> None:
        self.reference.save(folder)

    def checked_rows(self, batch: Batch) -> list[AnswerRow]:
        rows = answer_rows(batch)
        for answer in (answer for row in rows for answer in row):
            check_ids("input_ids", answer.input_ids, self.vocab_size)
            check_ids("labels", answer.labels[answer.labels != IGNORE_INDEX], self.vocab_size)
            check_length(len(answer.input_ids), self.max_positions)
        return rows

    def count(self, batch: Batch) -> Totals:
        rows = self.checked_rows(batch)
        return Totals(rows=len(rows), real_tokens=sum(map(self.real_tokens, rows)), supervised=len(rows))

    def real_tokens(self, row: AnswerRow) -> int:
        """Those that the speed is counted in."""
        return len(row[0].input_ids)

    def run_batch(self, batch: Batch, options: ForwardOptions) -> Totals:
        if self.context.split_model is not None and not options.scale:  # a filler, for ranks that wait for this one
            causal_lm.run_stock(self.context.split_model, batch, options)
            return Totals()
        return self.train_on(batch, options)

    @property
    def running_model(self) -> paddle.nn.Layer:
        return self.context.split_model or self.model

    def log_probs(self, rows: Sequence[AnswerRow]) -> np.ndarray:
        """[rows, answers], by the weights as they are now."""
        return answers.log_probs(self.running_model, rows, self.context.forward_options())

    def reference_of(self, rows: Sequence[AnswerRow]) -> np.ndarray:
        """[rows, 2]. Zeros for a loss that has no reference."""
        return self.reference.of(rows) if self.uses_reference else np.zeros((len(rows), 2))


def gradient_of(loss: Callable[[paddle.Tensor], paddle.Tensor], values: np.ndarray) -> np.ndarray:
    """Of the sum of `loss`, at these values."""
    leaf = paddle.to_tensor(values, stop_gradient=False)
    (gradient,) = paddle.grad(loss(leaf).sum(), leaf)
    return gradient.numpy()
