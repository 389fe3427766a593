"""The `Task`: all that the trainer's two loops need to know about what is being trained."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from paddle_trainers import sums
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Batch
from paddle_trainers.data.batching.loaders import Collate, Dataset
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.runners.choice import ExecutionPath, choose_path
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.stock import stock_inputs
from paddle_trainers.tasks.records import OutputRecord, Scorer
from paddle_trainers.totals import Totals

# A user's own loss, as PaddleNLP's `compute_loss`: the mean over a batch's supervised tokens.
CustomLoss = Callable[[paddle.nn.Layer, dict[str, paddle.Tensor]], paddle.Tensor]


@dataclass
class TaskContext:
    """What a trainer was given, as far as its task needs it."""

    model: paddle.nn.Layer
    args: TrainingArguments  # for PaddleNLP's keys
    settings: TrainerSettings  # for ours
    tokenizer: PretrainedTokenizerBase | TextTokenizer | None = None
    dataset: Dataset | None = None  # the training data, or else the evaluation data
    custom_loss: CustomLoss | None = None
    split_model: paddle.nn.Layer | None = None  # PaddleNLP's wrapper of a model that is split over ranks
    path: ExecutionPath = ExecutionPath()  # as `Task.choose_path` last chose it
    forward_options: Callable[[], ForwardOptions] = ForwardOptions  # for a pass that the task runs of its own accord


class Prediction(tuple[paddle.Tensor | None, paddle.Tensor | None, paddle.Tensor | None]):
    """The (loss, predictions, labels) of `prediction_step`, which also carries the sums behind that loss."""

    totals: Totals

    @classmethod
    def of(
        cls,
        totals: Totals,
        predictions: paddle.Tensor | np.ndarray | None = None,
        labels: paddle.Tensor | np.ndarray | None = None,
    ) -> "Prediction":
        """With the loss that the sums give."""
        totals = Totals.of(sums.read(totals.values()), totals.extra)
        loss = paddle.to_tensor(totals.nll / totals.supervised) if totals.supervised else None
        parts = [paddle.to_tensor(part) if isinstance(part, np.ndarray) else part for part in (predictions, labels)]
        return cls.with_totals(totals, loss, *parts)

    @classmethod
    def with_totals(cls, totals: Totals, *parts: paddle.Tensor | None) -> "Prediction":
        result = cls(parts)
        result.totals = totals
        return result


class PredictionStep(Protocol):
    """The trainer's `prediction_step`. It calls the task's `predict`, unless a user has overridden it."""

    def __call__(self, batch: Batch, *, loss_only: bool) -> Prediction: ...


class Task(ABC):
    """A subclass supplies the four abstract methods, and whichever of the others it needs.

    A task gives sums and counts, never means. The trainer divides, once it has added up all batches and ranks.
    """

    name = ""  # the value of the key `task`, if `finetune` can read its data
    has_perplexity = False
    generates = False  # whether evaluation also writes text
    lr_decay_ratio = 0.0  # where the linear schedule ends, unless the settings say
    runs_empty_batches = False  # whether `run_batch` talks to other ranks, so that a rank without rows must call it too
    extra_sums: tuple[str, ...] = ()  # the names in `Totals.extra`, which the ranks add up too
    label_names: list[str] | None = None  # the fields that hold a row's labels, for a task that can be told others
    columns: list[str] | None = None  # those of a table that are read, if not the arguments of the model's `forward`

    def __init__(self, context: TaskContext) -> None:
        self.context = context

    @property
    def model(self) -> paddle.nn.Layer:
        return self.context.model

    @property
    def args(self) -> TrainingArguments:
        return self.context.args

    @property
    def settings(self) -> TrainerSettings:
        return self.context.settings

    @abstractmethod
    def make_collator(self) -> Collate:
        """What makes a batch of some rows, unless the trainer was given a collator."""

    @abstractmethod
    def count(self, batch: Batch) -> Totals:
        """The batch's rows, real tokens and supervised units, without running the model. Refuses a malformed batch."""

    @abstractmethod
    def run_batch(self, batch: Batch, options: ForwardOptions) -> Totals:
        """Adds up the gradient of `options.scale` x the batch's summed loss, and returns the sums that it found."""

    @abstractmethod
    def predict(self, batch: Batch, options: ForwardOptions, *, loss_only: bool) -> Prediction:
        """The batch's counts and sums and, unless `loss_only`, its predictions and labels."""

    def scores(self, totals: Totals) -> dict[str, float]:
        """The figures that some sums give, in training's logs and in evaluation."""
        if not totals.supervised:
            return totals.accuracy()
        perplexity = {"ppl": totals.ppl} if self.has_perplexity else {}
        return {"loss": totals.loss, **perplexity, **totals.accuracy()}

    # Setting up

    def choose_path(self) -> ExecutionPath:
        reason = model_parallel_mode(self.args)
        if reason is None and self.context.custom_loss:
            reason = "the loss is a custom one"
        return choose_path(self.model, fast_path=self.settings.fast_path, stock_reason=reason)

    def set_generation(self, generates: bool) -> None:
        if generates:
            raise UserError("do_generation is for language models, and this model writes no text. Remove it.")

    def identity(self) -> dict[str, object]:
        """The task's part of what must stay the same for a checkpoint to be resumed."""
        return {}

    def usable_dataset(self, dataset: Dataset, purpose: str) -> Dataset:
        """The rows as the collator needs them. Refuses a dataset that the task cannot run on."""
        return dataset

    def save_state(self, folder: Path) -> None:  # noqa: B027
        """Writes the task's own files beside the weights of a checkpoint or a result. The first rank calls it."""

    # Training

    def before_weights_change(  # noqa: B027
        self, training: Iterable[Batch], evaluation: Iterable[Batch], saved: Path | None
    ) -> None:
        """Called on every rank before training, or before the weights in `saved` take the place of the model's.

        The task may read the batches that are to come. Each rank has its own, some of them empty, and as many.
        """

    def begin_epoch(self, dataset: Dataset, epoch: int) -> None:  # noqa: B027
        """Called before the rows of an epoch are read, also when it is resumed."""

    def begin_step(self, batches: Sequence[Batch]) -> None:  # noqa: B027
        """Called on every rank with its micro-batches of a step, before any of them runs."""

    def model_inputs(self, batch: Batch) -> dict[str, paddle.Tensor]:
        """The batch as the model's own `forward` takes it."""
        return stock_inputs(batch)

    # Evaluation

    @property
    def prediction_fill(self) -> int:
        """Pads the predictions and labels of all batches to one length."""
        return IGNORE_INDEX

    def begin_evaluation(self, batches: Iterable[Batch]) -> None:  # noqa: B027
        """Called on every rank before any batch is predicted. The task may read the batches, more than once."""

    def evaluate_batch(
        self, dataset: Dataset, row_numbers: Sequence[int], batch: Batch, step: PredictionStep, *, loss_only: bool
    ) -> tuple[Prediction, list[OutputRecord]]:
        """Runs `step` on the batch. A task that writes or scores a record for each row also returns those."""
        return step(batch, loss_only=loss_only), []

    def make_scorer(self, dataset: Dataset) -> Scorer | None:
        """What scores those records, if there are any."""
        return None

    def record_file_name(self, prefix: str) -> str:
        return f"{prefix}_output.json"
