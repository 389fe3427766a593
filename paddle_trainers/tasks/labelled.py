"""Rows with a label, on a model with a head. The head's kind and the settings choose one of `objectives/`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from paddle_trainers.config.keys import Effect, values_with
from paddle_trainers.config.task_names import ROW_TASKS
from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.data.batching.batches import Batch, as_array, check_ids, check_length
from paddle_trainers.data.batching.loaders import Dataset
from paddle_trainers.data.batching.sequences import Sequences, TaskCollator
from paddle_trainers.data.labelled.dataset import Groups, TaskDataset
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.config import longest_input
from paddle_trainers.models.head_spec import KINDS, HeadSpec
from paddle_trainers.parallel import ranks
from paddle_trainers.runners import labelled
from paddle_trainers.runners.choice import ExecutionPath
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.sums import total
from paddle_trainers.tasks.base import Prediction, PredictionStep, Task, TaskContext
from paddle_trainers.tasks.objectives.base import RowExample
from paddle_trainers.tasks.objectives.choice import choose_objective
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.totals import Totals

RECORDS = "records"  # the key of a batch's RecordRequest


@dataclass
class RecordRequest:
    """Travels in an evaluation batch, through any `prediction_step` of a user's, and collects the rows' records."""

    examples: Sequence[RowExample]  # what our own data knows of each row; empty for any other data
    records: list[OutputRecord] = field(default_factory=list)


def labelled_task(model: paddle.nn.Layer, args: object) -> str:
    """`args.task`, or else the task of the model's active head."""
    if not isinstance(model, TaskModel):
        raise UserError("TaskTrainer needs a model with a head. Pass model=add_head(load_model(name), kind, ...).")
    usual = KINDS[model.head.spec.kind][0]
    asked = getattr(args, "task", usual)
    return asked if asked in ROW_TASKS else usual


class LabelledTask(Task):
    """Serves the model's active head. `all_heads` are those whose labels share a batch, if others run beside it."""

    name = "classification"  # until the model has said
    label_names: list[str]

    def __init__(self, context: TaskContext, all_heads: Sequence[HeadSpec] = ()) -> None:
        super().__init__(context)
        self.name = labelled_task(self.model, self.args)
        if context.custom_loss:
            raise UserError("TaskTrainer takes no criterion or compute_loss. Set loss_type, or replace its objective.")
        head = self._head()
        self.objective = choose_objective(self.name, head, self.args, self.model.config.hidden_size, context.dataset)
        self.runs_empty_batches = self.objective.batch_wide
        self.max_positions = longest_input(self.model.config.to_dict())

        heads = all_heads or [head]
        self.label_names = list(dict.fromkeys(name for spec in heads for name in spec.label_fields))
        self.token_label_names = [spec.label_fields[0] for spec in heads if spec.kind == "tagging"]
        self.label_fields = list(self.label_names)
        if any(spec.kind == "span" for spec in heads):
            self.label_fields.append("labels")  # both positions in one field
        self.columns = ["input_ids", "attention_mask", "token_type_ids", "label", *self.label_fields]

    def _head(self) -> HeadSpec:
        """`label_names` in the arguments wins over the head's."""
        spec = self.model.head.spec
        return replace(spec, label_names=tuple(self.args.label_names)) if self.args.label_names else spec

    def make_collator(self) -> TaskCollator:
        pad_id = self.model.config.pad_token_id or 0
        return TaskCollator(pad_id, label_names=self.label_fields, token_labels=self.token_label_names)

    def choose_path(self) -> ExecutionPath:
        if self.settings.sequence_parallel_size > 1 and not self.model.causal:
            raise UserError("sequence_parallel_size splits a Llama's sequences, and this is an encoder. Remove it.")
        path = super().choose_path()
        if self.args.recompute and not path.fast:
            raise UserError(
                f"With task={self.name}, recompute needs the fast path, and {path.stock_reason}. Remove recompute."
            )
        return path

    def identity(self) -> dict[str, object]:
        loss_settings = values_with(TaskSettings.for_task(self.args, self.name), Effect.REFUSES_RESUME)
        return {"task": self.objective.description, "pooling": self.model.head.spec.pooling, **loss_settings}

    def begin_epoch(self, dataset: Dataset, epoch: int) -> None:
        if isinstance(dataset, Groups):  # it draws other negatives in each epoch
            dataset.epoch = epoch

    def _sequences(self, batch: Batch) -> Sequences:
        head = self._head()
        names = head.label_fields
        if head.kind == "span" and not head.label_names and "start_positions" not in batch:
            names = ("labels",)
        return Sequences.of(batch, self.model.implied_padding, names, self.label_fields, head.kind == "tagging")

    def count(self, batch: Batch) -> Totals:
        rows = self._sequences(batch)
        check_ids("input_ids", rows.ids, self.model.config.vocab_size)
        if not self.model.causal:
            check_ids("token_type_ids", rows.types, self.model.config.type_vocab_size)
        check_length(rows.lengths.max(), self.max_positions)
        return Totals(rows=len(rows.sizes), real_tokens=len(rows.ids), supervised=self.objective.units(rows))

    def _forward(self, rows: Sequences, batch: Batch, options: ForwardOptions) -> tuple[paddle.Tensor, Totals]:
        width = as_array(batch["input_ids"]).shape[1]
        return labelled.run(self.model, rows, options, width)

    def _loss(self, outputs: paddle.Tensor, rows: Sequences) -> tuple[paddle.Tensor, Totals]:
        loss, sums = self.objective.loss(outputs, rows)
        value = total(loss)
        return loss, replace(sums, objective=value, nll=sums.nll if self.settings.label_smoothing else value)

    def run_batch(self, batch: Batch, options: ForwardOptions) -> Totals:
        if self.objective.batch_wide and self.args.world_size > 1:
            return self._run_with_other_ranks(batch, options)
        totals = Totals()
        if not batch:
            return totals
        sequences = self._sequences(batch)
        for rows in [sequences] if self.objective.batch_wide else labelled.groups(sequences, options):
            if not self.objective.units(rows):
                continue
            outputs, work = self._forward(rows, batch, options)
            loss, sums = self._loss(outputs, rows)
            options.clock.switch("backward")
            (loss * options.scale).backward()
            totals += work + sums
        return totals

    def _run_with_other_ranks(self, batch: Batch, options: ForwardOptions) -> Totals:
        """Every rank finds the loss of all ranks' outputs together, and sends the gradient back through its own."""
        outputs = None
        work = Totals()
        own_part = None
        if batch:
            rows = self._sequences(batch)
            outputs, work = self._forward(rows, batch, options)
            own_part = (outputs.numpy(), rows)

        options.clock.switch("communication")
        # The ranks that share a sequence have the same outputs, so one of them stands for all.
        gathered = ranks.gather(own_part)[:: self.settings.sequence_parallel_size]
        options.clock.switch("forward")
        parts = {rank: part for rank, part in enumerate(gathered) if part}
        if not parts:
            return work
        all_rows = Sequences.joined([rows for _, rows in parts.values()])
        if not self.objective.units(all_rows):
            return work

        own_rank = self.args.dataset_rank
        tensors = [outputs if rank == own_rank else paddle.to_tensor(values) for rank, (values, _) in parts.items()]
        loss, sums = self._loss(paddle.concat(tensors), all_rows)
        if outputs is not None:
            options.clock.switch("backward")
            (loss * options.scale).backward()
        return work + sums if own_rank == 0 else work  # all ranks found the same sums, which count once

    def predict(self, batch: Batch, options: ForwardOptions, *, loss_only: bool) -> Prediction:
        """The outputs have a row for each sequence. Logits of tokens or choices are padded with -100."""
        batch = dict(batch)
        request = batch.pop(RECORDS, None)
        rows = self._sequences(batch)
        totals = self.count(batch)
        outputs = paddle.concat([self._forward(group, batch, options)[0] for group in labelled.groups(rows, options)])
        values = outputs.numpy()
        if not np.isfinite(values).all():
            raise UserError("The model's outputs are not finite, so its weights are unusable. Lower learning_rate.")
        if totals.supervised:
            totals += self._loss(outputs, rows)[1]
        if request:
            request.records += self.objective.records(values, rows, request.examples or [None] * len(rows.sizes))
        if loss_only:
            return Prediction.of(totals)
        return Prediction.of(totals, *self.objective.predictions(values, rows))

    def evaluate_batch(
        self, dataset: Dataset, row_numbers: Sequence[int], batch: Batch, step: PredictionStep, *, loss_only: bool
    ) -> tuple[Prediction, list[OutputRecord]]:
        if self.args.prediction_loss_only:
            return step(batch, loss_only=loss_only), []
        request = RecordRequest([])
        if isinstance(dataset, TaskDataset) and dataset.split.name != "train":  # which keeps no text
            request.examples = list(map(dataset.example, row_numbers))
        return step({**batch, RECORDS: request}, loss_only=loss_only), request.records

    def make_scorer(self, dataset: Dataset) -> Scorer:
        return self.objective.scorer()
