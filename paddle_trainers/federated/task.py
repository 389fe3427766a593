"""A client's tasks, on the one model that has a part for each: its own task, and the two of Assign."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paddle_trainers.config.federated import ASSIGN_TASKS
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Batch
from paddle_trainers.data.batching.loaders import Dataset
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.errors import UserError
from paddle_trainers.federated.batches import NUMBER, ATCCollator
from paddle_trainers.federated.generation import generate_texts
from paddle_trainers.federated.losses import TokenLoss
from paddle_trainers.federated.vocabulary import Vocabulary
from paddle_trainers.framework import paddle
from paddle_trainers.runners.choice import ExecutionPath
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.tasks.base import Prediction, PredictionStep, Task, TaskContext
from paddle_trainers.tasks.labelled import RECORDS, RecordRequest
from paddle_trainers.tasks.objectives.choice import choose_objective
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.tasks.text_outputs import TextScorer, text_record
from paddle_trainers.totals import Totals


class ClientTask(Task):
    """`name` is the task's, and `part` the member of the ATCModel that it trains beside the encoder."""

    def __init__(self, context: TaskContext, vocabulary: Vocabulary, name: str, part: str) -> None:
        super().__init__(context)
        if getattr(self.model, part, None) is None:
            raise UserError(f"The task {name} needs the model's {part}. Build the ATCModel with one.")
        self.vocabulary = vocabulary
        self.name = name

    def choose_path(self) -> ExecutionPath:
        return ExecutionPath()  # an ATCModel has no stock path

    def make_collator(self) -> ATCCollator:
        return ATCCollator(self.name, self.vocabulary)

    def sequences(self, batch: Batch) -> Sequences:
        return Sequences.of({name: value for name, value in batch.items() if name not in (NUMBER, RECORDS)}, None)

    def has_records(self, dataset: Dataset) -> bool:
        return self.name not in ASSIGN_TASKS and hasattr(dataset, "example") and not self.args.prediction_loss_only

    def evaluate_batch(
        self, dataset: Dataset, row_numbers: Sequence[int], batch: Batch, step: PredictionStep, *, loss_only: bool
    ) -> tuple[Prediction, list[OutputRecord]]:
        if not (self.has_records(dataset) and hasattr(dataset, "example")):
            return step(batch, loss_only=loss_only), []
        request = RecordRequest([dataset.example(number) for number in row_numbers])
        return step({**batch, RECORDS: request}, loss_only=loss_only), request.records


class ClientTokenTask(ClientTask):
    """A label for each token: seq2seq and denoise through the decoder, and mlm through its head."""

    def __init__(self, context: TaskContext, vocabulary: Vocabulary, name: str) -> None:
        super().__init__(context, vocabulary, name, "mlm_head" if name == "mlm" else "decoder")

    def count(self, batch: Batch) -> Totals:
        rows = self.sequences(batch)
        supervised = int((rows.labels != IGNORE_INDEX).sum())
        return Totals(rows=len(rows.sizes), real_tokens=len(rows.ids), supervised=supervised)

    def _labelled_states(self, rows: Sequences) -> paddle.Tensor:
        """The final states from which the labels are predicted."""
        is_labelled = rows.labels != IGNORE_INDEX
        positions = np.arange(is_labelled.shape[1])
        states = self.model.encode(rows)
        if self.name == "mlm":
            has_state = positions < rows.lengths[:, None]
        else:
            ids = np.pad(rows.labels[:, :-1], [(0, 0), (1, 0)], constant_values=self.vocabulary.begin)
            has_state = is_labelled | (positions == 0)  # a row without a target is its begin token
            states = self.model.decoder(ids[has_state], has_state.sum(axis=1), states, rows.lengths)
        return paddle.gather(states, paddle.to_tensor(np.flatnonzero(is_labelled[has_state])))

    def run_batch(self, batch: Batch, options: ForwardOptions) -> Totals:
        rows = self.sequences(batch)
        labels = rows.labels[rows.labels != IGNORE_INDEX]
        if not labels.size:
            return Totals()
        head = self.model.mlm_head if self.name == "mlm" else self.model.decoder.head
        is_smoothed = self.name == "seq2seq" and options.scale is not None
        smoothing = self.settings.label_smoothing if is_smoothed else 0.0

        def logits(states: paddle.Tensor) -> paddle.Tensor:
            with options.autocast():
                return head(states)

        with options.autocast():
            states = self._labelled_states(rows)
        loss = TokenLoss(logits, self.model.config.vocab_size, self.vocabulary.tokenizer.pad_id, smoothing)
        return loss(states, labels, options.scale)

    def predict(self, batch: Batch, options: ForwardOptions, *, loss_only: bool) -> Prediction:
        totals = self.count(batch) + self.run_batch(batch, options)
        request = batch.get(RECORDS)
        if request:
            rows = self.sequences(batch)
            with options.autocast():
                texts = generate_texts(self.model, self.vocabulary, self.settings, rows.by_sequence(rows.ids))
            request.records += map(text_record, request.examples, texts)
        return Prediction.of(totals)

    def make_scorer(self, dataset: Dataset) -> Scorer | None:
        if not self.has_records(dataset):
            return None
        return TextScorer(self.settings, has_targets=getattr(dataset, "has_targets", True))


class ClientLabelTask(ClientTask):
    """classification or span_qa, with the objectives of every other trainer."""

    def __init__(self, context: TaskContext, vocabulary: Vocabulary, name: str) -> None:
        super().__init__(context, vocabulary, name, "classifier")
        head = self.model.classifier.spec
        self.objective = choose_objective(name, head, self.args, self.model.config.hidden_size, None)

    def count(self, batch: Batch) -> Totals:
        rows = self.sequences(batch)
        return Totals(rows=len(rows.sizes), real_tokens=len(rows.ids), supervised=self.objective.units(rows))

    def _outputs(self, rows: Sequences, options: ForwardOptions) -> paddle.Tensor:
        with options.autocast():
            return self.model.classify(rows)

    def _loss(self, outputs: paddle.Tensor, rows: Sequences, scale: float | None) -> Totals:
        total, sums = self.objective.loss(outputs, rows)
        if scale is not None:
            (total * scale).backward()
        return replace(sums, objective=float(total), nll=sums.nll or float(total))

    def run_batch(self, batch: Batch, options: ForwardOptions) -> Totals:
        rows = self.sequences(batch)
        if not self.objective.units(rows):
            return Totals()
        return self._loss(self._outputs(rows, options), rows, options.scale)

    def predict(self, batch: Batch, options: ForwardOptions, *, loss_only: bool) -> Prediction:
        rows = self.sequences(batch)
        totals = self.count(batch)
        outputs = self._outputs(rows, options)
        if totals.supervised:
            totals += self._loss(outputs, rows, None)
        request = batch.get(RECORDS)
        if request:
            request.records += self.objective.records(outputs.numpy(), rows, request.examples)
        return Prediction.of(totals)

    def make_scorer(self, dataset: Dataset) -> Scorer | None:
        return self.objective.scorer() if self.has_records(dataset) else None


def make_client_task(context: TaskContext, vocabulary: Vocabulary, name: str) -> ClientTask:
    task_type = ClientTokenTask if name in ("seq2seq", *ASSIGN_TASKS) else ClientLabelTask
    return task_type(context, vocabulary, name)
