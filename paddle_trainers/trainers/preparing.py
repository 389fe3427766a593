"""From what a trainer's constructor is given to the model, the datasets and the tokenizer that it trains with."""

import os
from typing import cast

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.config.task_names import DECODER_TASKS
from paddle_trainers.data.batching.answers import UnpairedCollator
from paddle_trainers.data.batching.loaders import Collate, is_stream
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.tokenizer import load_tokenizer
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.tasks.base import Task
from paddle_trainers.tasks.labelled import LabelledTask, labelled_task
from paddle_trainers.tasks.reading.padding import with_padding
from paddle_trainers.tasks.reading.preparation import preparation_of
from paddle_trainers.trainers import job_keys
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.reader import DataReader, GivenData, config_of_model
from paddle_trainers.trainers.signature import KwargsAfterModel
from paddle_trainers.trainers.tokenizers import AnyTokenizer
from paddle_trainers.trainers.tokens import train_untrained_tokens


def task_name(task_type: type[Task] | None, model: paddle.nn.Layer, args: TrainingArguments) -> str:
    """The value of the key `task` for a trainer on this model. Empty if the trainer's task is none of those."""
    if task_type is None or not task_type.name:
        return ""
    if issubclass(task_type, LabelledTask) or (isinstance(model, TaskModel) and len(model.heads)):
        return labelled_task(model, args)
    return "seq2seq" if family_of_model(model).is_encoder_decoder else task_type.name


def given_tokenizer(tokenizer: AnyTokenizer | str | os.PathLike[str] | None) -> AnyTokenizer | None:
    return load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer


def prepare_inputs(reader: DataReader, given: KwargsAfterModel) -> dict[str, object]:
    """Reads the data and changes the model as the keys ask. Returns the arguments for PaddleNLP's Trainer."""
    args = reader.args
    model = reader.model
    if isinstance(args, FinetuneArguments) and args.are_applied:
        return {"train_dataset": None, "eval_dataset": None, "tokenizer": None, **given}
    if isinstance(args, FinetuneArguments):
        job_keys.check_model(model, args, reader.task)
    train, dev = reader.training_data(given.get("train_dataset"), cast(GivenData, given.get("eval_dataset")))
    if train is not None and not hasattr(train, "__len__") and is_stream(train) and args.max_steps <= 0:
        raise UserError("train_dataset has no length, so its epochs cannot be counted. Set max_steps.")

    has_optimizer = given.get("optimizers", (None, None))[0] is not None
    if isinstance(args, FinetuneArguments):
        job_keys.apply_to_model(reader, args, has_optimizer=has_optimizer)
    job_keys.record_pair_template(model, train)
    trains_tokens = reader.task in DECODER_TASKS and reader.settings.train_untrained_tokens and not has_optimizer
    if trains_tokens and isinstance(train, TokenDataset) and train.preparation and not hasattr(model, "lora_config"):
        train_untrained_tokens(model, args, train.preparation.tokenizer, train)

    tokenizer = reader.given_tokenizer
    is_named = tokenizer is None and isinstance(args, FinetuneArguments) and args.tokenizer_name_or_path
    if reader.has_read or is_named or preparation_of(dev if train is None else train):
        tokenizer = reader.tokenizer_of_run()
    return {**given, "train_dataset": train, "eval_dataset": dev, "tokenizer": tokenizer}


def default_collator(task: Task, reader: DataReader) -> Collate:
    """The task's own, with the widths that the keys ask for. KTO cuts to max_length only beside rows that we cut."""
    collator = task.make_collator()
    is_ours = preparation_of(task.context.dataset) is not None
    if not is_ours and (isinstance(collator, UnpairedCollator) or not isinstance(reader.args, FinetuneArguments)):
        return collator
    return with_padding(collator, reader.settings, config_of_model(reader.model))
