"""Makes a trainer's datasets of the paths and the rows of text that it is given, as `finetune` would."""

import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from datetime import date
from functools import cached_property
from typing import Any, cast

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.adapters.vocabulary import add_special_tokens
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.sources import Sources
from paddle_trainers.config.task_names import FINETUNE_TASKS, PROMPT_TASKS
from paddle_trainers.data.batching.loaders import Dataset, IndexedDataset
from paddle_trainers.data.choosing import present_splits
from paddle_trainers.data.io.memory import Data, as_location, is_data_frame, is_table
from paddle_trainers.data.labelled.store import read_splits
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.parallel import ranks
from paddle_trainers.tasks.reading.labelled import check_fits_head, keep_token_types, labelled_datasets
from paddle_trainers.tasks.reading.preparation import preparation_of
from paddle_trainers.tasks.reading.row_layout import row_layout
from paddle_trainers.tasks.reading.texts import lacks_date, read_texts
from paddle_trainers.trainers.recorded import recorded_settings
from paddle_trainers.trainers.tokenizers import (
    AnyTokenizer,
    as_paddlenlp_tokenizer,
    as_text_tokenizer,
    origin_of,
    stored_tokenizer,
)
from paddle_trainers.trainers.tokens import AddedTokens

GivenData = Dataset | Data

_TOKEN_FIELDS = {"input_ids", "prompt_ids"}


def config_of_model(model: paddle.nn.Layer) -> dict[str, Any]:
    """Empty for a model of the user's own that has none."""
    config = getattr(model, "config", None)
    return config.to_dict() if config is not None and hasattr(config, "to_dict") else {}


def _are_rows(data: object) -> bool:
    return isinstance(data, list | tuple) or is_table(data)


def _has_tokens_of(tokenizer: TextTokenizer, other: TextTokenizer) -> bool:
    return tokenizer.backend.get_vocab().items() >= other.backend.get_vocab().items()


def each_dataset(data: GivenData | None) -> list[GivenData]:
    """Those of an `eval_dataset`, which may be a dict of them by name."""
    named = data.values() if isinstance(data, dict) else [data]
    return [dataset for dataset in named if dataset is not None]


class DataReader:
    """`task` is the value of that key for this trainer, or empty if it reads no files.

    With `takes_text`, rows without token ids are for us to tokenise. Otherwise they are for the user's own collator.
    """

    def __init__(
        self,
        task: str,
        model: paddle.nn.Layer,
        args: TrainingArguments,
        tokenizer: AnyTokenizer | None,
        *,
        takes_text: bool,
    ) -> None:
        self.task = task
        self.model = model
        self.args = args
        self.takes_text = takes_text
        self.given_tokenizer = tokenizer
        self.has_read = False
        self.has_only_raw_rows = False  # whether all that `training_data` had to read was lists or tables of rows
        self.failure: UserError | None = None  # of reading those
        self.added = AddedTokens()  # those that `text_tokenizer` got for the training rows
        self._training_keys: Mapping[str, object] | None = None  # once the training rows are known to be ours
        self._stored_form: tuple[str | None, int] | None = None

    @property
    def settings(self) -> FinetuneSettings:
        """The keys of `args`, which may be stock arguments, under those that the training rows were made with."""
        names = [field.name for field in fields(FinetuneSettings) if hasattr(self.args, field.name)]
        values = {name: getattr(self.args, name) for name in names}
        return FinetuneSettings(**{**values, **(self._training_keys or {}), "task": self.task})

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        """A copy of the tokenizer that was given, or else the model's own."""
        settings = self.settings
        name = settings.tokenizer_name_or_path or origin_of(self.model) or settings.model_name_or_path
        if self.given_tokenizer is not None:
            tokenizer = as_text_tokenizer(self.given_tokenizer, config_of_model(self.model))
        elif name:
            tokenizer = stored_tokenizer(settings, name)
        else:
            raise UserError("Rows of text need a tokenizer. Pass tokenizer=load_tokenizer(name) to the trainer.")
        self._stored_form = (tokenizer.chat_template, tokenizer.vocab_size)
        return tokenizer

    def tokenizer_of_run(self) -> AnyTokenizer:
        """The one to save: the one that was given, unless the rows went through another template or more tokens."""
        tokenizer = self.text_tokenizer
        if self.given_tokenizer is not None and self._stored_form == (tokenizer.chat_template, tokenizer.vocab_size):
            return self.given_tokenizer
        return as_paddlenlp_tokenizer(tokenizer)

    def tokenizer_for(self, dataset: Dataset) -> AnyTokenizer | None:
        """For a trainer that has none, and meets rows that we made. It decodes their predictions."""
        preparation = preparation_of(dataset)
        return preparation and as_paddlenlp_tokenizer(preparation.tokenizer)

    def is_unread(self, data: object) -> bool:
        """Whether it is a path, or rows of text. Only a list or a table is looked into, since reading may cost."""
        if isinstance(data, str | os.PathLike) or is_data_frame(data):
            return True
        if isinstance(data, Mapping):  # of splits, unless it has rows by their numbers
            return all(isinstance(key, str | os.PathLike) for key in data)
        if not (self.takes_text and _are_rows(data)):
            return False
        rows = cast(IndexedDataset, data)
        first = rows[0] if len(rows) else None
        return isinstance(first, str | os.PathLike) or (isinstance(first, Mapping) and _TOKEN_FIELDS.isdisjoint(first))

    def training_data(self, train: GivenData | None, dev: GivenData | None) -> tuple[Dataset | None, object]:
        """The trainer's two datasets. Without `dev`, the data that is given for training may have such a split."""
        unread = [data for data in (train, *each_dataset(dev)) if self.is_unread(data)]
        self.has_only_raw_rows = bool(unread) and all(map(_are_rows, unread))
        try:
            return self._training_data(train, dev)
        except UserError as error:
            if not self.has_only_raw_rows:
                raise
            self.failure = error
        self.has_read = False
        self.added = AddedTokens()
        return cast(Dataset | None, train), dev

    def _training_data(self, train: GivenData | None, dev: GivenData | None) -> tuple[Dataset | None, object]:
        has_named_sets = isinstance(dev, dict)
        if self.is_unread(train):
            reads_dev = dev is None or (self.is_unread(dev) and not has_named_sets)
            datasets = self._read_training_data(train, dev if reads_dev else None, finds_dev=dev is None)
            train = datasets["train"]
            dev = datasets.get("dev", dev)
        self._follow(dev if train is None else train)
        if isinstance(dev, dict):
            dev = {name: self.dataset(each, "dev") for name, each in dev.items()}
        elif dev is not None:
            dev = self.dataset(dev, "dev")
        return cast(Dataset | None, train), dev

    def dataset(self, data: GivenData, split: str) -> Dataset:
        """Rows to evaluate or predict, laid out as those of training are."""
        if not self.is_unread(data):
            self._check_prepared(data)
            return cast(Dataset, data)
        settings = replace(self.settings, dev_fraction=0.0)
        if self._training_keys is not None:  # the tokenizer has their template
            settings = replace(settings, chat_template=None, chat_template_kwargs=None)
        settings.dataset_name_or_path = {split: as_location(data, split)}
        return self._read(settings, copy(self.text_tokenizer), [split])[split]

    def _read_training_data(self, train: object, dev: object, *, finds_dev: bool) -> Mapping[str, Dataset]:
        settings = self.settings
        if settings.dev_fraction and not finds_dev:
            raise UserError("dev_fraction is set, but eval_dataset is given too. Remove one.")
        if settings.additional_special_tokens:
            added = add_special_tokens(self.text_tokenizer.backend, settings.additional_special_tokens)
            self.added = AddedTokens(*added)
        location = as_location(train, "train")
        if not finds_dev:
            location = {"train": location, "dev": None if dev is None else as_location(dev, "dev")}
        settings.dataset_name_or_path = cast(Sources, location)
        splits = ["train", "dev"] if "dev" in present_splits(settings) else ["train"]
        return self._read(settings, self.text_tokenizer, splits)

    def _read(
        self, settings: FinetuneSettings, tokenizer: TextTokenizer, splits: Sequence[str]
    ) -> Mapping[str, Dataset]:
        if self.task not in FINETUNE_TASKS:
            raise UserError("This trainer and its task read no files or rows of text. Give it rows with input_ids.")
        self.has_read = True
        config = config_of_model(self.model)
        seed = self.args.seed
        if lacks_date(settings, tokenizer):
            recorded = ranks.on_first_rank(lambda: recorded_settings(self.args).get("chat_template_date"))
            settings.chat_template_date = str(recorded or ranks.on_first_rank(date.today))
        if self.task in PROMPT_TASKS:
            return ranks.on_every_rank(lambda: read_texts(settings, tokenizer, config, splits, seed))
        head = self.model.head.spec
        layout = row_layout(settings, config, head)
        read = ranks.on_every_rank(lambda: read_splits(settings, layout, tokenizer, splits, seed))
        keep_token_types(tokenizer, config)
        return labelled_datasets(read, head, settings, layout, tokenizer, seed)

    def _follow(self, dataset: object) -> None:
        """Takes the keys and the template of rows that we made, here or in `load_data`."""
        preparation = preparation_of(dataset)
        if preparation is None:
            return
        self._check_prepared(dataset)
        self._training_keys = preparation.keys
        if self.given_tokenizer is None and not self.has_read:
            self.text_tokenizer = copy(preparation.tokenizer)
        elif not self.has_read and not _has_tokens_of(self.text_tokenizer, preparation.tokenizer):
            raise UserError(
                "The data was made with another tokenizer than the trainer's, so its ids mean other tokens. Give "
                "load_data the trainer's model or tokenizer."
            )
        self.text_tokenizer.chat_template = preparation.tokenizer.chat_template

    def _check_prepared(self, dataset: object) -> None:
        preparation = preparation_of(dataset)
        if preparation is None or not self.task:
            return
        if preparation.task != self.task:
            raise UserError(
                f"The data was made for task={preparation.task}, and this trainer has task={self.task}. Give load_data "
                "and the arguments the same task."
            )
        if self.task not in PROMPT_TASKS:
            check_fits_head(dataset, self.model.head.spec, self.args.label_names)
