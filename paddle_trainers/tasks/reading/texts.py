"""The datasets of the tasks whose rows have a prompt: causal_lm, seq2seq, dpo and kto."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.task_names import DECODER_TASKS
from paddle_trainers.console import notice
from paddle_trainers.data.build import build_splits
from paddle_trainers.data.labelled.reading import likely_task
from paddle_trainers.data.preferences.builder import PreferenceBuilder
from paddle_trainers.data.preferences.dataset import PreferenceDataset
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.data.text.prompts import stop_ids
from paddle_trainers.data.text.reading import UnknownShape
from paddle_trainers.data.text.released import ReleasedRows
from paddle_trainers.data.text.seq2seq import prepare_seq2seq
from paddle_trainers.data.tokenizer.template_choice import chosen_template, writes_date
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import context_length
from paddle_trainers.tasks.reading.preparation import preparation_for


@contextmanager
def _naming_the_fitting_task() -> Iterator[None]:
    """For labelled rows, the usual advice to set `columns` would train a language model to write their labels."""
    try:
        yield
    except UnknownShape as error:
        task = likely_task(error.path, error.settings)
        if task is None:
            raise
        choice = "reranker or to embedding" if task == "reranker" else task
        raise UserError(
            f"{error.path} has the columns of another task. Set task to {choice}. To train a language model on them "
            "instead, say which to use with the setting columns."
        ) from error


@_naming_the_fitting_task()
def read_texts(
    settings: FinetuneSettings, tokenizer: TextTokenizer, config: Mapping[str, Any], splits: Sequence[str], seed: int
) -> dict[str, TokenDataset]:
    """`config` is the model's. `tokenizer.chat_template` becomes the template in use."""
    positions = context_length(config)
    is_seq2seq = settings.task == "seq2seq"
    data = _data_settings(settings, None if is_seq2seq else positions)
    released = None
    if is_seq2seq:
        datasets = prepare_seq2seq(data, tokenizer, splits, seed=seed, positions=positions)
        released = ReleasedRows(data, tokenizer, seed, is_seq2seq=True, positions=positions)
    elif settings.task == "causal_lm":
        datasets = prepare(data, tokenizer, splits, seed=seed, generation=settings.eval_with_do_generation)
        released = ReleasedRows(data, tokenizer, seed)
    else:
        datasets = _preferences(
            PreferenceBuilder(data, tokenizer, settings.task, settings.max_pair_length), splits, seed
        )
    for split, dataset in datasets.items():
        dataset.preparation = preparation_for(split, settings, tokenizer)
        dataset.released = released if split == "train" else None
    return datasets


def lacks_date(settings: FinetuneSettings, tokenizer: TextTokenizer) -> bool:
    """Whether the chat template writes a day into the rows, and `chat_template_date` has yet to say which."""
    if settings.task not in DECODER_TASKS or settings.chat_template_date:
        return False
    return writes_date(chosen_template(_data_settings(settings, None), tokenizer))


def _data_settings(settings: FinetuneSettings, positions: int | None) -> DataSettings:
    """With lengths that fit the model."""
    data = DataSettings.copy_of(settings)
    if data.chat_template == settings.model_name_or_path:  # PaddleNLP's way to ask for the model's own
        data.chat_template = None
    if positions and data.max_length > positions:
        if data.is_set("max_length"):
            notice(f"max_length is cut from {data.max_length} to the model's {positions} positions.")
        data.max_length = positions
        if data.src_length >= positions:
            data.src_length = DataSettings.src_length
    return data


def _preferences(builder: PreferenceBuilder, splits: Sequence[str], seed: int) -> dict[str, TokenDataset]:
    datasets: dict[str, TokenDataset] = {}
    for name, split in build_splits(builder, splits, seed).items():
        ends = stop_ids(builder.settings, builder.tokenizer, chat=split.store.facts["chat"])
        datasets[name] = PreferenceDataset(split.store, split.rows, ends)
    return datasets
