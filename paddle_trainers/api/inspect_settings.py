"""Which data `inspect` reads, and with which settings: the given keys over a config's, and the task that fits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_trainers.api.settings.given import config_values, given_in, typed_values
from paddle_trainers.api.settings.preference_keys import with_preference_keys
from paddle_trainers.checkpoint.model_folders import base_model_of
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.keys import Effect, keys_with
from paddle_trainers.config.source_list import Source, sources_in
from paddle_trainers.console import notice
from paddle_trainers.data.io.records import BadRows
from paddle_trainers.data.labelled.reading import likely_task
from paddle_trainers.data.preferences.reading import has_pair_columns, preference_task
from paddle_trainers.data.reading import SplitFiles
from paddle_trainers.data.text.reading import ConversationFile
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.models.families import family_of
from paddle_trainers.models.hub import model_folder
from paddle_trainers.storage import read_json_object

KEYS = keys_with(FinetuneSettings, Effect.READING | Effect.TOKENIZING)
_SOURCES_KEY = "dataset_name_or_path"
# With one of these, a `question` is a labelled row's, though a language model's shape fits too.
_LABEL_COLUMNS = {"answers", "answer_start", "is_impossible", "positives", "negatives", "documents", "score"}
_PREFERENCE_COLUMNS = {"chosen", "sort"}


def typed_keys(keys: Mapping[str, object], has_model: bool) -> dict[str, Any]:
    """Refuses a key that would change nothing of what is shown."""
    for name in keys:
        if name not in KEYS:
            raise UserError(f"inspect has no key {name!r}.{nearest(name, KEYS)} Its keys are {', '.join(KEYS)}.")
    typed = typed_values(FinetuneSettings, given_in("the call of inspect", keys))
    token_keys = [name for name in keys_with(FinetuneSettings, Effect.TOKENIZING) if name in typed]
    if token_keys and not has_model:
        raise UserError(f"--{token_keys[0]} acts on tokens, so it needs --model.")
    return typed


def choose_sources(data: object, config: str | None, keys: Collection[str]) -> list[Source]:
    """Those of `data`, or else the config's. One that the config has too is read as it says there."""
    configured = sources_in(_configured(config, [_SOURCES_KEY]).get(_SOURCES_KEY))
    sources = configured if data is None else [_as_configured(source, configured) for source in sources_in(data)]
    if not sources:
        raise UserError(f"There is no data to show. Give a FILE, or a --config that has {_SOURCES_KEY}.")
    return [_without_keys(source, keys) for source in sources]


def choose_settings(
    config: str | None, keys: dict[str, Any], first_split: SplitFiles, model: Path | None
) -> FinetuneSettings:
    """The keys over the config. Where the task is not the config's own, its keys for other tasks are left out."""
    configured = _configured(config, KEYS)
    task = keys.get("task", configured.get("task"))
    if task is None:
        task = _detect_task(first_split, DataSettings.of(FinetuneSettings(**configured | keys)), model)
    if task != configured.get("task", FinetuneSettings.task):
        configured = {name: value for name, value in configured.items() if KEYS[name].serves_task(task)}
    settings = FinetuneSettings(**configured | keys)
    settings.task = task
    settings.check()
    return settings


def _configured(config: str | None, names: Collection[str]) -> dict[str, Any]:
    """The config's values of these keys, as `finetune` reads them."""
    return config_values(config, FinetuneSettings, names, with_preference_keys) if config else {}


def _as_configured(source: Source, configured: Sequence[Source]) -> Source:
    for entry in configured:
        if Path(entry.path).resolve() == Path(source.path).resolve():
            return replace(source, splits=source.splits or entry.splits, reading={**entry.reading, **source.reading})
    return source


def _without_keys(source: Source, names: Collection[str]) -> Source:
    return replace(source, reading={name: value for name, value in source.reading.items() if name not in names})


def _detect_task(files: SplitFiles, settings: DataSettings, model: Path | None) -> str:
    """A language model's if the first file has one of its shapes, or else the task whose labelled rows it has."""
    path = files.paths[0]
    settings = settings.for_source(files.source)
    task = None
    try:
        file = ConversationFile(path, settings, BadRows(), predict=files.predict)
    except UserError:
        task = preference_task(path, settings) or likely_task(path, settings)
        if task is None and has_pair_columns(path, settings):
            task = "dpo"  # whose reader says what is wrong with the rows
        if task is None:
            raise
    else:
        if _PREFERENCE_COLUMNS.intersection(file.unused):
            task = preference_task(path, settings)
        elif file.shape.secondary and _LABEL_COLUMNS.intersection(file.unused):
            task = likely_task(path, settings)
    if task is not None:
        notice(f"the columns are those of task={task}. --task reads them for another.")
        return task
    return "seq2seq" if model and _is_encoder_decoder(model) else "causal_lm"


def _is_encoder_decoder(model: Path) -> bool:
    """A causal model's rows need only its tokenizer, so its config may be missing, or one that we cannot train."""
    base_name = base_model_of(model)
    if base_name is not None:
        return _is_encoder_decoder(model_folder(base_name, weights=False))
    path = model / "config.json"
    return path.is_file() and family_of(read_json_object(path)).is_encoder_decoder
