"""A client's trainer: the base trainer's loop, a round at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.config.federated import ASSIGN_TASKS, TASKS
from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.batching.loaders import MicroBatch, StreamSteps
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.errors import UserError
from paddle_trainers.federated.batches import NUMBER, ATCCollator, Numbered
from paddle_trainers.federated.generation import write
from paddle_trainers.federated.losses import Contrast, TokenLoss
from paddle_trainers.federated.model import ATCModel
from paddle_trainers.federated.vocabulary import Vocabulary
from paddle_trainers.framework import paddle
from paddle_trainers.optim import factory
from paddle_trainers.tasks import text_outputs
from paddle_trainers.tasks.objectives.choice import choose_objective
from paddle_trainers.totals import Totals
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.evaluation import Prediction, Record, Scorer
from paddle_trainers.trainers.interruption import Interruption
from paddle_trainers.trainers.persistence import Progress

_PART_FOR = {"mlm": "mlm_head", "denoise": "decoder", "seq2seq": "decoder"}


@dataclass
class _RoundSteps(StreamSteps):
    """The planned steps from `completed` on, across epochs. `earlier` of them belong to earlier rounds."""

    earlier: int = 0

    def _rest_of_epoch(self) -> tuple[int, Iterator[dict[str, Any]]]:
        size, plan = len(self.dataset), self.plan
        first, done = divmod(self.completed(), plan.steps_per_epoch(size))
        steps = islice((step for epoch in count(first) for step in plan.epoch(size, epoch)), done, None)
        batches = (rows for step in steps for rows in plan.deal(step))
        collated = (dict(self.collate([self.dataset[row] for row in rows])) if rows else {} for rows in batches)
        return self.completed() - self.earlier, collated


class _AtOnce(Interruption):
    """Part of a round is of no use, so a signal does not wait for a checkpoint."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        yield


class ATCTrainer(BaseTrainer):
    """Takes an ATCModel, its Vocabulary, and the keyword arguments of PaddleNLP's Trainer.

    `args.task` is classification, span_qa or seq2seq. `args.max_steps` is a round's steps, and `args.decay_steps` the
    whole stage's. Each `train_round` goes on with the same optimizer and schedule.
    """

    has_perplexity = False

    def __init__(self, model: Any = None, vocabulary: Vocabulary | None = None, **trainer_kwargs: Any) -> None:
        args = trainer_kwargs.get("args")
        if not isinstance(model, ATCModel) or vocabulary is None or getattr(args, "task", None) not in TASKS:
            raise UserError(f"ATCTrainer needs an ATCModel, its Vocabulary, and args.task of {', '.join(TASKS)}.")
        for name in ("criterion", "data_collator"):
            if trainer_kwargs.get(name) is not None:
                raise UserError(f"ATCTrainer takes no {name}, since each of its tasks has its own. Remove it.")
        super().__init__(model=model, **trainer_kwargs)
        unoffered = [
            name for name in ("fp16", "bf16", "recompute", "neftune", "sortish_sampler") if getattr(args, name)
        ]
        if unoffered or self.args.world_size > 1:
            raise UserError(f"ATCTrainer does not run with {next(iter(unoffered), 'several ranks')}. Go without.")
        self.vocabulary, self._steps_before = vocabulary, 0
        self.contrast: Contrast | None = None
        self.use_task(self.args.task)
        if self.task != "seq2seq":
            self.objective = choose_objective(self.task, model.classifier.spec, args, model.config.hidden_size, None)
        self._contrastive: list[float] = []
        self._logged = 0

    def use_task(self, task: str) -> None:
        """The client's own task, or one of Assign's on its inputs."""
        if task not in (self.args.task, *ASSIGN_TASKS):
            raise UserError(f"This trainer's tasks are {self.args.task}, {', '.join(ASSIGN_TASKS)}, not {task!r}.")
        if getattr(self.model, part := _PART_FOR.get(task, "classifier"), None) is None:
            raise UserError(f"The task {task} needs the model's {part}. Build the ATCModel with one.")
        self.task, self.data_collator = task, ATCCollator(task, self.vocabulary)

    # Rounds

    def create_optimizer(self, lr_scheduler: Any = None) -> Any:
        if self.optimizer is None:
            options: dict[str, Any] = {"adafactor": self.settings.adafactor, "decays": lambda name: True}
            self.optimizer = factory.make_optimizer(self.model, self.args, self.lr_scheduler, **options)
        return self.optimizer

    def get_train_dataloader(self) -> StreamSteps:
        if self.args.max_steps < 1:
            raise UserError("ATCTrainer counts a round in steps. Set max_steps.")
        rows, done = Numbered(self._usable(self.train_dataset, "training")), self._steps_before
        hooks = (lambda: done + self.state.global_step, self.clock.restart)
        return _RoundSteps(rows, self.data_collator, self.make_plan(), *hooks, earlier=done)

    def train_round(self, number: int, task: str | None = None, contrast: Contrast | None = None) -> dict[str, float]:
        """Trains round `number`, from 1. Its rows, draws and rates depend on that number, not on earlier rounds."""
        self.use_task(task or self.args.task)
        self.contrast, self._contrastive, self._logged = contrast, [], 0
        self._steps_before = (number - 1) * self.args.max_steps
        self.create_optimizer_and_scheduler(self.args.max_steps)
        self.lr_scheduler.step(self._steps_before)
        for parameter in self.model.parameters():  # AdamW would go on moving the parts that this task does not use
            parameter.clear_gradient(False)
        patient, self._interruption = self._interruption, _AtOnce()
        try:
            self.train()
        finally:
            self.use_task(self.args.task)
            self._interruption = patient
        whole = self.progress.whole
        figures = {"examples": int(whole.rows), "loss": whole.loss, **whole.accuracy(), "learning_rate": self.step_rate}
        return figures | self._mean_contrastive(0)

    def read_progress(self, checkpoint: str | None) -> Progress:
        """The log goes on from round to round."""
        return Progress(log_lines=self.run_log.lines) if self._steps_before else super().read_progress(checkpoint)

    def _mean_contrastive(self, start: int) -> dict[str, float]:
        return {"contrastive_loss": float(np.mean(values))} if (values := self._contrastive[start:]) else {}

    def log(self, logs: dict[str, Any], **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= {"round": self._steps_before // self.args.max_steps + 1, **self._mean_contrastive(self._logged)}
            self._logged = len(self._contrastive)
        super().log(logs, **kwargs)

    # One step

    def sequences(self, batch: Mapping[str, Any]) -> Sequences:
        return Sequences.of({name: value for name, value in batch.items() if name != NUMBER}, None)

    def count(self, batch: Mapping[str, Any]) -> Totals:
        rows = self.sequences(batch)
        units = int((rows.labels != IGNORE_INDEX).sum()) if self.task in _PART_FOR else self.objective.units(rows)
        return Totals(rows=len(rows.sizes), real_tokens=len(rows.ids), supervised=units)

    def _token_loss(self, rows: Sequences, scale: float | None) -> Totals:
        model, labelled, states = self.model, rows.labels != IGNORE_INDEX, self.model.encode(rows)
        if self.task == "mlm":
            picked = labelled[np.arange(labelled.shape[1]) < rows.lengths[:, None]]
            head, states = model.mlm_head, paddle.gather(states, paddle.to_tensor(np.flatnonzero(picked)))
        else:
            ids = np.pad(rows.labels[:, :-1], [(0, 0), (1, 0)], constant_values=self.vocabulary.begin)
            fed = labelled | (np.arange(labelled.shape[1]) == 0)  # a row without a target is its begin token
            head, states = model.decoder.head, model.decoder(ids[fed], fed.sum(axis=1), states, rows.lengths)
            states = paddle.gather(states, paddle.to_tensor(np.flatnonzero(labelled[fed])))
        smoothing = self.settings.label_smoothing if self.task == "seq2seq" and scale is not None else 0.0
        loss = TokenLoss(head, model.config.vocab_size, self.vocabulary.codec.pad_id, smoothing)
        return loss(states, rows.labels[labelled], scale)

    def _row_loss(self, outputs: paddle.Tensor, rows: Sequences, scale: float | None) -> Totals:
        total, sums = self.objective.loss(outputs, rows)
        if scale is not None:
            (total * scale).backward()
        return replace(sums, objective=float(total), nll=sums.nll or float(total))

    def run_batch(self, batch: Mapping[str, Any], scale: float) -> Totals:
        rows = self.sequences(batch)
        if not self.count(batch).supervised:
            return Totals()
        if self.task in _PART_FOR:
            return self._token_loss(rows, scale)
        return self._row_loss(self.model.classify(rows), rows, scale)

    def training_step(self, model: Any, inputs: MicroBatch) -> paddle.Tensor:
        """The contrastive term is a mean over the whole step's synthetic rows, however the step is split."""
        result, contrast = super().training_step(model, inputs), self.contrast
        if contrast is None or not len(contrast.positives) or inputs.index < len(inputs.step) - 1:
            return result
        numbers = np.concatenate([batch[NUMBER] for batch in inputs.step if batch])
        if len(rows := numbers[numbers < len(contrast.tokens)]):
            self._contrastive.append(0.0)
            if len(contrast.negatives):
                loss = contrast.loss(self.model.represent, rows)
                loss.backward()
                self._contrastive[-1] = float(loss)
        return result

    # Evaluation

    @paddle.no_grad()
    def evaluate_batch(
        self, dataset: Any, numbers: Sequence[int], inputs: Mapping[str, Any], keep: bool
    ) -> tuple[Prediction, list[Record]]:
        rows, totals, records = self.sequences(inputs), self.count(inputs), []
        examples = list(map(dataset.example, numbers)) if self.make_scorer(dataset) else []
        if self.task in _PART_FOR:
            totals += self._token_loss(rows, None) if totals.supervised else Totals()
            if examples:
                texts = write(self.model, self.vocabulary, self.settings, rows.by_sequence(rows.ids))
                records = list(map(text_outputs.text_record, examples, texts))
        else:
            outputs = self.model.classify(rows)
            totals += self._row_loss(outputs, rows, None) if totals.supervised else Totals()
            records = self.objective.records(outputs.numpy(), rows, examples) if examples else []
        return Prediction.of(totals, None), records

    def make_scorer(self, dataset: Any) -> Scorer | None:
        if self.task in ASSIGN_TASKS or not hasattr(dataset, "example") or self.args.prediction_loss_only:
            return None
        return text_outputs.TextScorer(self.settings, dataset) if self.task == "seq2seq" else self.objective.scorer()

    def record_file(self, prefix: str) -> Path:
        return self.output_dir / f"{prefix}_output.json"
