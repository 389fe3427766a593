"""`load_data`: a trainer's datasets, from anything that `finetune` reads."""

import os
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.api.settings.given import given_keywords, typed_values
from paddle_trainers.checkpoint.model_folders import config_of
from paddle_trainers.config.finetune import FinetuneSettings, row_keys
from paddle_trainers.config.keys import keys_of
from paddle_trainers.config.source_list import SPLITS
from paddle_trainers.config.task_names import PROMPT_TASKS
from paddle_trainers.console import own_notices
from paddle_trainers.data.choosing import present_splits
from paddle_trainers.data.io.memory import Data, as_location
from paddle_trainers.data.labelled.dataset import TaskDataset
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.inputs import model_name, read_tokenizer
from paddle_trainers.jobs.labelled import read_with_head
from paddle_trainers.models.families import family_of
from paddle_trainers.models.head_spec import KINDS
from paddle_trainers.parallel import ranks
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.tasks.reading.texts import lacks_date, read_texts
from paddle_trainers.trainers.reader import config_of_model
from paddle_trainers.trainers.tokenizers import AnyTokenizer, as_text_tokenizer, origin_of

# Besides those that shape rows. They choose the model's files, or the head whose labels the rows get.
_OTHER_KEYS = ("task", "revision", "problem_type", "reranker_head", "loss_type")


@own_notices()
def load_data(
    dataset_name_or_path: Data,
    model: str | os.PathLike[str] | paddle.nn.Layer | AnyTokenizer,
    *,
    tokenizer: AnyTokenizer | None = None,
    splits: Sequence[str] | None = None,
    seed: int = TrainingArguments.seed,
    **keys: object,
) -> dict[str, TokenDataset | TaskDataset]:
    """Reads, checks and tokenises data as `finetune` does, and returns a dataset for each of train, dev and test.

    A trainer takes them as `train_dataset` and `eval_dataset`, and in `evaluate` and `predict`. It saves their chat
    template and their keys with the run. A classification's datasets have the `kind` and the `labels` for `add_head`.

    Args:
        dataset_name_or_path: A file, a glob, a folder, a Hub name, rows in memory, or a dict of those by split.
        model: The model that the rows are for: its name or folder, or the loaded model. It decides the tokenizer and
            the longest row. For a language model, its tokenizer may stand in its place.
        tokenizer: The tokenizer, if not the model's own. It is left unchanged.
        splits: Those to read. By default all that the data has; a lone file is train.
        seed: Chooses the rows that `dev_fraction` holds out, and those of a mix.
        **keys: `task`, and the keys that shape rows, such as `max_length`, `columns`, `chat_template` and
            `dev_fraction`. By default the task is causal_lm, seq2seq for an encoder-decoder, or that of the head.

    Raises:
        UserError: For a mistake in the keys or the data.
    """
    values = _checked_keys(keys)
    values["dataset_name_or_path"] = as_location(dataset_name_or_path)
    if isinstance(model, str | os.PathLike):
        values["model_name_or_path"] = os.fspath(model)
        config = config_of(model_name(FinetuneSettings(**values)))
    elif isinstance(model, paddle.nn.Layer):
        values["model_name_or_path"] = origin_of(model)
        config = config_of_model(model)
    elif tokenizer is None and hasattr(model, "save_pretrained"):
        tokenizer = model
        config = {}
    else:
        raise UserError(f"The model is a {type(model).__name__}. Give its name or folder, or what load_model returns.")
    values["task"] = values.get("task") or _usual_task(model, config)
    settings = FinetuneSettings(**values)
    settings.check()
    if not settings.model_name_or_path and (tokenizer is None or settings.task not in PROMPT_TASKS):
        raise UserError(f"For task={settings.task}, load_data needs the model's name, or a model from load_model.")

    names = _checked_splits(splits) if splits is not None else present_splits(settings) or ["train"]
    text_tokenizer = read_tokenizer(settings) if tokenizer is None else as_text_tokenizer(tokenizer, config)
    if settings.task not in PROMPT_TASKS:
        return dict(read_with_head(settings, text_tokenizer, config, names, seed).datasets)
    if lacks_date(settings, text_tokenizer):
        settings.chat_template_date = ranks.on_first_rank(date.today).isoformat()
    return dict(ranks.on_every_rank(lambda: read_texts(settings, text_tokenizer, config, names, seed)))


def _checked_keys(keys: Mapping[str, object]) -> dict[str, Any]:
    for name in keys.keys() - {*row_keys(), *_OTHER_KEYS}:
        if name in keys_of(FinetuneSettings) or name in TrainingArguments.__dataclass_fields__:
            raise UserError(f"{name} does not shape rows, so load_data does not take it. Give it to FinetuneArguments.")
    return typed_values(FinetuneSettings, given_keywords(keys))


def _usual_task(model: object, config: Mapping[str, Any]) -> str:
    if isinstance(model, TaskModel) and len(model.heads):
        return KINDS[model.head.spec.kind][0]
    family = family_of(config)
    if family.is_encoder:
        raise UserError("The model is an encoder, which serves several tasks. Set task, such as to classification.")
    return "seq2seq" if family.is_encoder_decoder else "causal_lm"


def _checked_splits(splits: Sequence[str]) -> list[str]:
    names = [splits] if isinstance(splits, str) else list(splits)
    if not names or not set(names) <= set(SPLITS):
        raise UserError(f"splits must be some of {', '.join(SPLITS)}, not {splits!r}.")
    return [name for name in SPLITS if name in names]
