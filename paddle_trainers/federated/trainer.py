"""A client's trainer: the base trainer's loop, a round at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, cast

import numpy as np
from typing_extensions import Unpack

from paddle_trainers.checkpoint.checkpointer import Progress
from paddle_trainers.config.federated import ASSIGN_TASKS
from paddle_trainers.config.task_names import FEDERATED_TASKS
from paddle_trainers.console import notice
from paddle_trainers.data.batching.loaders import MicroBatch, StreamSteps
from paddle_trainers.errors import UserError
from paddle_trainers.federated.batches import NUMBER, IndexedRows, Numbered
from paddle_trainers.federated.losses import Contrast
from paddle_trainers.federated.model import ATCModel
from paddle_trainers.federated.task import make_client_task
from paddle_trainers.federated.vocabulary import Vocabulary
from paddle_trainers.framework import paddle
from paddle_trainers.optim import factory
from paddle_trainers.tasks.base import Task, TaskContext
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.feeding import make_plan
from paddle_trainers.trainers.inherited import on_cpu
from paddle_trainers.trainers.signature import KwargsAfterModel, shows_trainer_kwargs


@dataclass
class _RoundSteps(StreamSteps):
    """The planned steps from `completed` on, across epochs. `earlier` of them belong to earlier rounds."""

    dataset: Numbered
    earlier: int = 0

    def _rest_of_epoch(self) -> tuple[int, Iterator[dict[str, Any]]]:
        size = len(self.dataset)
        first_epoch, done = divmod(self.completed(), self.plan.steps_per_epoch(size))
        steps = (step for epoch in count(first_epoch) for step in self.plan.epoch(size, epoch))
        batches = (rows for step in islice(steps, done, None) for rows in self.plan.deal(step))
        collated = (dict(self.collate([self.dataset[row] for row in rows])) if rows else {} for rows in batches)
        return self.completed() - self.earlier, collated


class ATCTrainer(BaseTrainer):
    """Takes an ATCModel, its Vocabulary, and the arguments of PaddleNLP's Trainer by name.

    `args.task` is classification, span_qa or seq2seq. `args.max_steps` is a round's steps, and `args.decay_steps` the
    whole stage's. Each `train_round` goes on with the same optimizer and schedule, and every parameter decays.
    The model comes from `paddle_trainers.federated.model.ATCModel(name)`, and the vocabulary from
    `paddle_trainers.federated.vocabulary.Vocabulary.of(name)`.
    """

    announces_path = False

    @shows_trainer_kwargs
    def __init__(
        self,
        model: ATCModel | None = None,
        vocabulary: Vocabulary | None = None,
        **trainer_kwargs: Unpack[KwargsAfterModel],
    ) -> None:
        args = trainer_kwargs.get("args")
        if not isinstance(model, ATCModel) or vocabulary is None or getattr(args, "task", None) not in FEDERATED_TASKS:
            raise UserError(
                f"ATCTrainer needs an ATCModel, its Vocabulary, and args.task of {', '.join(FEDERATED_TASKS)}."
            )
        for name in ("criterion", "data_collator"):
            if trainer_kwargs.get(name) is not None:
                raise UserError(f"ATCTrainer takes no {name}, since each of its tasks has its own. Remove it.")
        if getattr(args, "bf16", False) and getattr(args, "fp16_opt_level", None) == "O2" and not on_cpu():
            raise UserError("Clients exchange float32 weights, which O2 would round. Set fp16_opt_level to O1.")
        self.vocabulary = vocabulary
        self.contrast: Contrast | None = None
        self._earlier_steps = 0
        self._contrastive_losses: list[float] = []  # of this round's steps
        self._logged_losses = 0
        super().__init__(model, **trainer_kwargs)
        for name in ("fp16", "recompute", "neftune", "sortish_sampler"):
            if getattr(args, name):
                raise UserError(f"ATCTrainer does not run with {name}. Go without.")
        if self.args.world_size > 1:
            raise UserError("ATCTrainer does not run with several ranks. Go without.")
        if not self.settings.fast_path:
            notice("fast_path=false has no effect, since an ATCModel has no stock path.")
        model.use_precision("bfloat16" if self.args.bf16 else "float32")

    def make_task(self, context: TaskContext) -> Task:
        return make_client_task(context, self.vocabulary, self.args.task)

    def use_task(self, task: str) -> None:
        """The client's own task, or one of Assign's on its inputs."""
        if task not in (self.args.task, *ASSIGN_TASKS):
            raise UserError(f"This trainer's tasks are {self.args.task}, {', '.join(ASSIGN_TASKS)}, not {task!r}.")
        self.task = make_client_task(self.task.context, self.vocabulary, task)
        self.data_collator = self.task.make_collator()

    def create_optimizer(
        self, lr_scheduler: paddle.optimizer.lr.LRScheduler | None = None
    ) -> paddle.optimizer.Optimizer:
        """Every parameter decays."""
        if self.optimizer is None:
            self.optimizer = factory.make_optimizer(
                self.model, self.args, self.lr_scheduler, adafactor=self.settings.adafactor, decays=lambda name: True
            )
        return self.optimizer

    def get_train_dataloader(self) -> StreamSteps:
        if self.args.max_steps < 1:
            raise UserError("ATCTrainer counts a round in steps. Set max_steps.")
        return _RoundSteps(
            Numbered(cast(IndexedRows, self.usable_dataset(self.train_dataset, "training"))),
            self.data_collator,
            make_plan(self.args, self.settings),
            completed=lambda: self._earlier_steps + self.state.global_step,
            before_step=self.clock.restart,
            earlier=self._earlier_steps,
        )

    def train_round(self, number: int, task: str | None = None, contrast: Contrast | None = None) -> dict[str, float]:
        """Trains round `number`, from 1. Its rows, draws and rates depend on that number, not on earlier rounds.

        `task` is mlm or denoise, in place of the client's own. In the result, `loss` is the task's alone, as a mean
        over the round's labels, and `contrastive_loss` a mean over the steps that had that term.
        """
        self.use_task(task or self.args.task)
        self.contrast = contrast
        self._contrastive_losses = []
        self._logged_losses = 0
        self._earlier_steps = (number - 1) * self.args.max_steps
        self.create_optimizer_and_scheduler(self.args.max_steps)
        self.lr_scheduler.step(self._earlier_steps)
        for parameter in self.model.parameters():  # AdamW would go on moving the parts that this task does not use
            parameter.clear_gradient(False)
        self.run_report.enabled = False  # a round is no whole run
        self.interruption.enabled = False  # part of a round is of no use, so a signal does not wait for a checkpoint
        try:
            self.train()
        finally:
            self.use_task(self.args.task)
            self.interruption.enabled = True
        whole = self.progress.whole
        return {
            "examples": int(whole.rows),
            **self.task.scores(whole),
            "learning_rate": self.step_rate,
            **self._mean_contrastive_loss(since=0),
        }

    def represent(self, states: np.ndarray, tokens: np.ndarray) -> paddle.Tensor:
        """The model's vectors of some synthetic rows, in the precision of its training."""
        with self.autocast_smart_context_manager():
            return self.model.represent(states, tokens)

    def fresh_progress(self) -> Progress:
        """The log goes on from round to round."""
        return Progress(log_lines=self.run_log.lines if self._earlier_steps else 0)

    def _mean_contrastive_loss(self, since: int) -> dict[str, float]:
        losses = self._contrastive_losses[since:]
        return {"contrastive_loss": float(np.mean(losses))} if losses else {}

    def log(self, logs: dict[str, Any], **kwargs: object) -> None:
        if "loss" in logs:
            logs["round"] = self._earlier_steps // self.args.max_steps + 1
            logs |= self._mean_contrastive_loss(since=self._logged_losses)
            self._logged_losses = len(self._contrastive_losses)
        super().log(logs, **kwargs)

    def training_step(self, model: paddle.nn.Layer, inputs: MicroBatch) -> paddle.Tensor:
        result = super().training_step(model, inputs)
        is_last = inputs.index == len(inputs.step) - 1
        if is_last and self.contrast is not None and len(self.contrast.positives):
            self._add_contrastive_loss(self.contrast, np.concatenate([batch[NUMBER] for batch in inputs.step if batch]))
        return result

    def _add_contrastive_loss(self, contrast: Contrast, row_numbers: np.ndarray) -> None:
        """It is a mean over the whole step's synthetic rows, however the step is split."""
        synthetic_rows = row_numbers[row_numbers < len(contrast.tokens)]
        if not len(synthetic_rows):
            return
        if not len(contrast.negatives):
            self._contrastive_losses.append(0.0)
            return
        loss = contrast.loss(self.represent, synthetic_rows)
        (loss * contrast.weight).backward()
        self._contrastive_losses.append(float(loss))
