"""The trainers for preferences. Their reference is the model as it was given, which scores the rows before it changes."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path

from typing_extensions import Unpack

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer.trainer_utils import EvalLoopOutput

from paddle_trainers.adapters.lora import adapter_weights, lora_layers
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.checkpoint.reference_log_probs import ReferenceLogProbs, load_reference, row_key
from paddle_trainers.console import progress, say
from paddle_trainers.data.batching.answers import answer_rows
from paddle_trainers.data.batching.batches import Batch
from paddle_trainers.data.batching.loaders import Dataset, EvaluationBatches
from paddle_trainers.data.io.records import counted
from paddle_trainers.data.preferences.dataset import PreferenceDataset, WithOtherAnswers
from paddle_trainers.errors import UserError
from paddle_trainers.parallel import ranks
from paddle_trainers.tasks.base import Task
from paddle_trainers.tasks.preferences.base import PreferenceTask
from paddle_trainers.tasks.preferences.dpo import DPOTask
from paddle_trainers.tasks.preferences.kto import KTOTask
from paddle_trainers.trainers import feeding
from paddle_trainers.trainers.adapter import AdapterTrainer
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.evaluation import EvaluationRequest
from paddle_trainers.trainers.interruption import exit_for
from paddle_trainers.trainers.signature import KwargsAfterModel, shows_trainer_kwargs


class PreferenceTrainer(BaseTrainer):
    """Sees to it that the task has the reference's log-probabilities of every row that it is given."""

    task: PreferenceTask

    @shows_trainer_kwargs
    def __init__(self, model: paddle.nn.Layer | None = None, **trainer_kwargs: Unpack[KwargsAfterModel]) -> None:
        super().__init__(model, **trainer_kwargs)
        self.later_datasets: list[Dataset] = []  # besides eval_dataset, those that are evaluated after training
        self._has_starting_weights = True
        self._starting_adapter: dict[str, paddle.Tensor] = {}  # where only an adapter is trained

    def usable_dataset(self, dataset: Dataset | None, purpose: str) -> Dataset:
        dataset = super().usable_dataset(dataset, purpose)
        if self.task.uses_reference and feeding.as_indexed(dataset) is None:
            raise UserError(
                f"The reference scores the rows for {purpose} beforehand, so they need a length and an index. Pass a "
                "list, or another dataset that has them."
            )
        return dataset

    def use_reference_of(self, run: Path) -> None:
        """For a model that was loaded from a preference run, to be scored against that run's reference."""
        stored = load_reference(run)
        self.task.reference |= stored
        self._has_starting_weights = not stored

    def before_weights_change(self, saved: Path | None) -> None:
        if not self.task.uses_reference:
            return
        if saved is not None:
            self.task.reference |= load_reference(saved)
        self._score_reference(self._planned_batches(), None, "training")
        given = self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]
        most_rounds = self.args.max_evaluate_steps if self.args.max_evaluate_steps > 0 else None
        for dataset in [*given, *self.later_datasets]:
            if dataset is not None:
                self._score_reference(self.get_eval_dataloader(dataset), most_rounds, "evaluation")
        if self._has_starting_weights and (lora_layers(self.model) or adapters_of(self.model) is not None):
            self._starting_adapter = _copies(adapter_weights(self.model))
        self._has_starting_weights = False

    def evaluate_task(self, task: Task, batches: EvaluationBatches, request: EvaluationRequest) -> EvalLoopOutput:
        if self.task.uses_reference:
            self._score_reference(batches, request.max_rounds, "evaluation")
        self.task.begin_evaluation(batch for rows, batch in islice(batches, request.max_rounds) if rows)
        return super().evaluate_task(task, batches, request)

    def _planned_batches(self) -> EvaluationBatches:
        """The rows that training will reach, which in a run of less than an epoch are not all."""
        args = self.args
        dataset = feeding.as_indexed(self.usable_dataset(self.train_dataset, "training"))
        assert dataset is not None
        plan = feeding.make_plan(args, self.settings)
        steps_per_epoch = plan.steps_per_epoch(len(dataset))
        steps = args.max_steps if args.max_steps > 0 else math.ceil(steps_per_epoch * args.num_train_epochs)
        if steps < steps_per_epoch and not plan.sortish:
            dataset = paddle.io.Subset(dataset, list(chain.from_iterable(islice(plan.epoch(len(dataset), 0), steps))))
        return feeding.evaluation_batches(dataset, self.data_collator, args)

    def _score_reference(self, batches: EvaluationBatches, most_rounds: int | None, purpose: str) -> None:
        """The ranks share out the rows that have no score yet, and each keeps all the results."""
        reference = self.task.reference
        known = len(reference)
        start = time.perf_counter()
        self.model.eval()
        rounds = min(filter(None, [batches.rounds, most_rounds]), default=None)
        with progress("Reference", rounds, "batch", hidden=self.quiet) as bar:
            for _, batch in islice(batches, most_rounds):
                for scored in ranks.together(partial(self._score_new_rows, batch, purpose)):
                    reference |= scored
                if self._has_starting_weights and self.interruption.ask_ranks():  # nothing is there to save yet
                    raise exit_for(self.interruption.ask_ranks())
                bar.update()
        if len(reference) > known:
            seconds = time.perf_counter() - start
            say(f"The reference scored {counted(len(reference) - known, 'row')} for {purpose} in {seconds:.1f} s.")

    def _score_new_rows(self, batch: Batch, purpose: str) -> ReferenceLogProbs:
        if not batch:
            return {}
        self.task.count(batch)
        by_key = {row_key(row): row for row in answer_rows(batch)}
        new_rows = {key: row for key, row in by_key.items() if key not in self.task.reference}
        if not new_rows:
            return {}
        with self._starting_weights(purpose):
            log_probs = self.task.log_probs(list(new_rows.values()), self.forward_options())
        return dict(zip(new_rows, log_probs.tolist(), strict=True))

    @contextmanager
    def _starting_weights(self, purpose: str) -> Iterator[None]:
        """An adapter is small enough to keep its first values. A whole model is not."""
        if self._has_starting_weights:
            yield
            return
        if not self._starting_adapter:
            raise UserError(
                f"The reference has not scored these rows for {purpose}, and the model no longer has the weights that "
                "it started from. Run the training's own command with them as its dev or test split: a finished run "
                "is not trained again. In Python, add them to trainer.later_datasets before train()."
            )
        weights = adapter_weights(self.model)
        trained = _copies(weights)
        _assign(weights, self._starting_adapter)
        try:
            yield
        finally:
            _assign(weights, trained)


def _copies(weights: Mapping[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    return {name: weight.detach().clone() for name, weight in weights.items()}


@paddle.no_grad()
def _assign(weights: Mapping[str, paddle.Tensor], values: Mapping[str, paddle.Tensor]) -> None:
    for name, weight in weights.items():
        paddle.assign(values[name], weight)


class DPOTrainer(PreferenceTrainer):
    """Tunes a causal language model on pairs of answers. Takes the arguments of PaddleNLP's Trainer.

    A row has the token ids `prompt_ids`, `chosen_ids` and `rejected_ids`. docs/preferences.md has the losses.
    """

    task_type: type[Task] = DPOTask


class KTOTrainer(PreferenceTrainer):
    """Tunes a causal language model on single answers. Takes the arguments of PaddleNLP's Trainer.

    A row has the token ids `prompt_ids` and `completion_ids`, and a `label` that is true if the answer is desirable.
    """

    task_type: type[Task] = KTOTask

    def usable_dataset(self, dataset: Dataset | None, purpose: str) -> Dataset:
        rows = feeding.as_indexed(super().usable_dataset(dataset, purpose))
        assert rows is not None
        return rows if isinstance(rows, PreferenceDataset) else WithOtherAnswers(rows)


class DPOAdapterTrainer(DPOTrainer, AdapterTrainer):
    """For the command, on a model with named adapters."""


class KTOAdapterTrainer(KTOTrainer, AdapterTrainer):
    """For the command, on a model with named adapters."""
