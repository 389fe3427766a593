"""A trainer's datasets, tokenizer and collator: as they were given, and as the trainer has made them."""

from collections.abc import Sequence
from typing import Protocol, cast

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.console import notice
from paddle_trainers.data.batching.loaders import Collate, Dataset
from paddle_trainers.errors import UserError
from paddle_trainers.tasks.base import Task
from paddle_trainers.tasks.reading.preparation import preparation_of
from paddle_trainers.trainers import job_keys, preparing
from paddle_trainers.trainers.reader import DataReader, GivenData, each_dataset
from paddle_trainers.trainers.signature import KwargsAfterModel
from paddle_trainers.trainers.tokenizers import AnyTokenizer


class FedTrainer(Protocol):
    """The members of a trainer that hold its inputs. A program may assign any of them."""

    args: TrainingArguments
    train_dataset: Dataset | None
    eval_dataset: Dataset | None
    tokenizer: AnyTokenizer | None


class Inputs:
    """Rows of text in a list or a table are tokenised as the trainer is made, unless they are for the user's collator.

    That collator may also be assigned afterwards. So a failure to read such rows is raised only when they are needed,
    and the assignment brings the rows back as they were given.
    """

    def __init__(
        self, trainer: FedTrainer, task: str, model: paddle.nn.Layer, given: KwargsAfterModel, *, has_own_loader: bool
    ) -> None:
        self._trainer = trainer
        self._given = {**given, "tokenizer": preparing.given_tokenizer(given.get("tokenizer"))}
        takes_text = bool(task) and given.get("data_collator") is None and not has_own_loader
        tokenizer = cast(AnyTokenizer | None, self._given["tokenizer"])
        self._reader = DataReader(task, model, given["args"], tokenizer, takes_text=takes_text)
        self.prepared = preparing.prepare_inputs(self._reader, given)  # the arguments for PaddleNLP's Trainer
        self._own_collator: Collate | None = None

    def make_collator(self, task: Task) -> Collate:
        self._own_collator = preparing.default_collator(task, self._reader)
        return self._own_collator

    def note_collator(self, collator: Collate) -> None:
        """Called as the trainer gets one."""
        if self._own_collator is None or collator is self._own_collator:
            return
        self._reader.takes_text = False
        if not self._reader.has_only_raw_rows:
            return
        for name in ("train_dataset", "eval_dataset", "tokenizer"):
            if self._is_as_prepared(name):
                setattr(self._trainer, name, self._given.get(name))

    def _is_as_prepared(self, name: str) -> bool:
        return getattr(self._trainer, name) is self.prepared[name]

    def _raise_failure(self) -> None:
        is_unchanged = self._is_as_prepared("train_dataset") and self._is_as_prepared("eval_dataset")
        if self._reader.failure and self._reader.takes_text and is_unchanged:
            raise self._reader.failure

    def check_training_rows(self) -> None:
        self._raise_failure()
        if self._reader.is_unread(self._trainer.train_dataset):
            raise UserError("A trainer reads a path or rows of text as it is made. Pass train_dataset to a new one.")

    def dataset(self, data: GivenData | None, purpose: str) -> Dataset:
        """Reads what is still a path or rows of text."""
        trainer = self._trainer
        if data is None or self._reader.is_unread(data):
            self._raise_failure()
        if data is None:
            raise UserError(
                f"There is no data for {purpose}. Pass it to the trainer, as train_dataset or eval_dataset. Only "
                "finetune(...) reads dataset_name_or_path."
            )
        dataset = self._reader.dataset(data, "test" if purpose == "prediction" else "dev")
        if trainer.tokenizer is None and preparation_of(dataset):
            trainer.tokenizer = self._reader.tokenizer_for(dataset)
        if job_keys.is_left_to_trainer(trainer.args):
            datasets = [trainer.train_dataset, trainer.eval_dataset, dataset]
            job_keys.name_idle_data_keys(trainer.args, datasets, self._reader.task)
        return dataset

    def keys_ask_for_generation(self) -> bool:
        """For a causal model, whose rows of tokens have another form when it generates, which only their user knows."""
        trainer = self._trainer
        if not (job_keys.is_left_to_trainer(trainer.args) and trainer.args.eval_with_do_generation):
            return False
        given: Sequence[object] = each_dataset(trainer.eval_dataset)
        if all(map(preparation_of, given or [trainer.train_dataset])):
            return True
        notice("eval_with_do_generation has no effect unless the trainer is made with texts. Pass do_generation=True.")
        return False
