"""The trainer for classification, reranking, embedding and span QA."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainerCallback

from paddle_trainers.config.tasks import ROW_TASKS, TaskSettings
from paddle_trainers.data.batching.batches import as_array
from paddle_trainers.data.batching.sequences import Sequences, TaskCollator
from paddle_trainers.data.labelled.dataset import Groups, TaskDataset
from paddle_trainers.errors import UserError
from paddle_trainers.models.encoders import longest_input
from paddle_trainers.models.head_spec import KINDS, HeadSpec
from paddle_trainers.parallel import ranks
from paddle_trainers.runners import causal_lm as paths
from paddle_trainers.runners import labelled as task_paths
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.tasks.objectives.base import Objective
from paddle_trainers.tasks.objectives.choice import choose_objective
from paddle_trainers.totals import Totals
from paddle_trainers.trainers.evaluation import Prediction, Record, Scorer
from paddle_trainers.trainers.two_paths import TwoPathTrainer

Tensor: TypeAlias = paddle.Tensor
_EXAMPLES = "examples"  # in a batch from our own data: the rows as text, and a list for their records


class _EpochDraws(TrainerCallback):
    """Tells a dataset that draws its negatives which epoch it is."""

    def __init__(self, trainer: "TaskTrainer") -> None:
        self.trainer = trainer

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if isinstance(data := self.trainer.train_dataset, Groups):
            data.epoch = state.global_step // self.trainer.make_plan().steps_per_epoch(len(data))


class TaskTrainer(TwoPathTrainer):
    """Takes the keyword arguments of PaddleNLP's Trainer. The model comes from `load_model` or `add_head`.

    The task is `args.task`, or else that of the model's active head. docs/tasks.md gives the form of a dataset's rows.
    """

    has_perplexity, reads_label_names = False, True

    def __init__(self, model: Any = None, **trainer_kwargs: Any) -> None:
        if not isinstance(model, TaskModel):
            raise UserError("TaskTrainer needs a model with a head. Pass model=add_head(load_model(name), kind, ...).")
        if trainer_kwargs.get("criterion") is not None or type(self).compute_loss is not TwoPathTrainer.compute_loss:
            raise UserError("TaskTrainer takes no criterion or compute_loss. Set loss_type, or replace its objective.")
        given = (trainer_kwargs.get(key) for key in ("train_dataset", "eval_dataset"))
        self._first_data, self._width = next((x for x in given if x is not None), None), model.config.hidden_size
        self.task, self.objective = self.job_for(model.head.spec, trainer_kwargs.get("args"))
        self.runs_empty_batches = self.objective.batch_wide
        self._longest = longest_input(model.config.to_dict())
        super().__init__(model=model, **trainer_kwargs)
        specs = [self._labelled(head.spec) for head in self.active_heads(model)]
        self.label_names = list(dict.fromkeys(name for spec in specs for name in spec.label_fields))
        self._fields = [*self.label_names, *(["labels"] if any(spec.kind == "span" for spec in specs) else [])]
        self._signature_columns = ["input_ids", "attention_mask", "token_type_ids", "label", *self._fields]
        if trainer_kwargs.get("data_collator") is None:
            tags = [spec.label_fields[0] for spec in specs if spec.kind == "tagging"]
            self.data_collator = TaskCollator(
                model.config.pad_token_id or 0, label_names=self._fields, token_labels=tags
            )
        self.add_callback(_EpochDraws(self))

    def job_for(self, spec: HeadSpec, args: Any) -> tuple[str, Objective]:
        """The task of a head, and its objective."""
        task = task if (task := getattr(args, "task", "")) in ROW_TASKS else KINDS[spec.kind][0]
        return task, choose_objective(task, spec, args, self._width, self._first_data)

    def active_heads(self, model: Any) -> list[Any]:
        return [model.head]

    def _labelled(self, spec: HeadSpec) -> HeadSpec:
        """`label_names` in the arguments wins over the head's."""
        return replace(spec, label_names=tuple(self.args.label_names)) if self.args.label_names else spec

    def identity(self) -> dict[str, Any]:
        settings = TaskSettings.taken_from(self.args, self.task)
        shaping = ("loss_temperature", "contrastive_margin", "in_batch_negatives", "false_negative_margin")
        chosen = {name: getattr(settings, name) for name in (*shaping, "matryoshka_sizes", "matryoshka_weights")}
        return {
            **super().identity(),
            "task": self.objective.description,
            "pooling": self.model.head.spec.pooling,
            **chosen,
        }

    def unsupported_reason(self) -> str | None:
        return task_paths.unsupported_reason(self.model)

    def _choose_path(self) -> None:
        if self.sequence_group and not self.model.causal:
            raise UserError("sequence_parallel_size splits a Llama's sequences, and this is an encoder. Remove it.")
        if self.args.recompute and (reason := self.why_stock_path()):
            raise UserError(f"With task={self.task}, recompute needs the fast path, and {reason}. Remove recompute.")
        super()._choose_path()

    def _sequences(self, batch: Mapping[str, Any]) -> Sequences:
        spec = self._labelled(self.model.head.spec)
        joined = spec.kind == "span" and not spec.label_names and "start_positions" not in batch
        names = ("labels",) if joined else spec.label_fields
        return Sequences.of(batch, self.model.implied_padding, names, self._fields, spec.kind == "tagging")

    def count(self, batch: Mapping[str, Any]) -> Totals:
        rows, config = self._sequences(batch), self.model.config
        limits = [("input_ids", rows.ids, config.vocab_size)]
        limits += [] if self.model.causal else [("token_type_ids", rows.types, config.type_vocab_size)]
        for name, values, size in limits:
            if not 0 <= values.min() <= values.max() < size:
                raise UserError(
                    f"{name} holds ids from {values.min()} to {values.max()}, and the model has {size}. Use the "
                    "model's own tokenizer."
                )
        if self._longest and (length := rows.lengths.max()) > self._longest:
            raise UserError(f"A row has {length} positions, and the model has {self._longest}. Cut the rows shorter.")
        return Totals(rows=len(rows.sizes), real_tokens=len(rows.ids), supervised=self.objective.units(rows))

    def _outputs(
        self, rows: Sequences, batch: Mapping[str, Any], options: paths.ForwardOptions
    ) -> tuple[Tensor, Totals]:
        options.clock.switch("forward")
        options = replace(
            options,
            dtype=self._dtype(),
            autocast=self.autocast_smart_context_manager,
            sequence_group=self.sequence_group,
        )
        if self._fast:
            outputs, flops = task_paths.run_fast(self.model, rows, options)
            return outputs, Totals(flops=flops)
        width = as_array(batch["input_ids"]).shape[1]
        padding = Totals(padded_tokens=width * len(rows.lengths) - len(rows.ids))
        return task_paths.run_stock(self.model, rows, options, width), padding

    def _groups(self, rows: Sequences) -> list[Sequences]:
        """On a CPU the fast path runs some rows at a time, and holds only their activations."""
        in_groups = self._fast and paddle.get_device() == "cpu"
        return list(rows.groups(paths.CPU_GROUP_TOKENS)) if in_groups else [rows]

    def _loss(self, outputs: Tensor, rows: Sequences) -> tuple[Tensor, Totals]:
        total, sums = self.objective.loss(outputs, rows)
        value = float(total)
        return total, replace(sums, objective=value, nll=sums.nll if self.settings.label_smoothing else value)

    def run_batch(self, batch: Mapping[str, Any], scale: float) -> Totals:
        options, sums = paths.ForwardOptions(recompute=self.args.recompute, clock=self.clock), Totals()
        if self.objective.batch_wide:
            return self._run_with_other_ranks(batch, options, scale)
        for rows in filter(self.objective.units, self._groups(self._sequences(batch))):
            outputs, work = self._outputs(rows, batch, options)
            total, own = self._loss(outputs, rows)
            self.clock.switch("backward")
            (total * scale).backward()
            sums += work + own
        return sums

    def _run_with_other_ranks(self, batch: Mapping[str, Any], options: paths.ForwardOptions, scale: float) -> Totals:
        """Every rank finds the loss of all ranks' outputs together, and sends the gradient back through its own."""
        outputs: Tensor = None
        rows, sums = self._sequences(batch) if batch else None, Totals()
        if rows is not None:
            outputs, sums = self._outputs(rows, batch, options)
        self.clock.switch("communication")
        own = None if rows is None else (outputs.numpy(), rows)
        parts = ranks.gather(own)[:: self.sequence_group.size if self.sequence_group else 1]
        self.clock.switch("forward")
        mine, present = self.args.dataset_rank, [(number, *part) for number, part in enumerate(parts) if part]
        if not present or not self.objective.units(joined := Sequences.joined([part for *_, part in present])):
            return sums
        tensors = [outputs if number == mine else paddle.to_tensor(values) for number, values, _ in present]
        total, shared = self._loss(paddle.concat(tensors), joined)
        if outputs is not None:
            self.clock.switch("backward")
            (total * scale).backward()
        return sums + shared if mine == 0 else sums

    @paddle.no_grad()
    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        """(loss, outputs, labels), with a row for each sequence. Logits of tokens or choices are padded with -100."""
        if not self._announced:
            self._choose_path()
        if self.model.training:
            self.model.eval()
        batch = dict(inputs)
        examples, records = batch.pop(_EXAMPLES, (None, None))
        rows, totals = self._sequences(batch), self.count(batch)
        outputs = paddle.concat([self._outputs(part, batch, paths.ForwardOptions())[0] for part in self._groups(rows)])
        if not np.isfinite(values := outputs.numpy()).all():
            raise UserError("The model's outputs are not finite, so its weights are unusable. Lower learning_rate.")
        if totals.supervised:
            totals += self._loss(outputs, rows)[1]
        if records is not None:
            records += self.objective.records(values, rows, examples or [None] * len(rows.sizes))
        loss = paddle.to_tensor(totals.nll / totals.supervised) if totals.supervised else None
        if prediction_loss_only:
            return Prediction.of(totals, loss)
        return Prediction.of(totals, loss, *map(paddle.to_tensor, self.objective.predictions(values, rows)))

    def evaluate_batch(
        self, dataset: Any, numbers: Sequence[int], inputs: Mapping[str, Any], keep: bool
    ) -> tuple[Prediction, list[Record]]:
        if self.args.prediction_loss_only:
            return super().evaluate_batch(dataset, numbers, inputs, keep)
        examples = list(map(dataset.example, numbers)) if isinstance(dataset, TaskDataset) else None
        records: list[Record] = []
        return self.predict_batch({**inputs, _EXAMPLES: (examples, records)}, loss_only=not keep), records

    def make_scorer(self, dataset: Any) -> Scorer:
        return self.objective.scorer()

    def record_file(self, prefix: str) -> Path:
        return self.output_dir / f"{prefix}_output.json"
