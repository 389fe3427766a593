"""What `generate` and `chat` share: from a model's name and the given keys to checked settings. Imports no Paddle."""

import os
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from types import SimpleNamespace

from paddle_trainers.api.settings.given import given_keywords, typed_value
from paddle_trainers.checkpoint.manifest import MANIFEST, SETTINGS_FILE, checkpoint_steps, read_manifest
from paddle_trainers.config.foreign_keys import advice_for
from paddle_trainers.config.inference import InferenceSettings
from paddle_trainers.config.keys import Effect, keys_with
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.jobs.generate_request import GenerationRequest
from paddle_trainers.models.hub import at_revision, model_folder
from paddle_trainers.storage import read_json_object


def typed_keys(function: str, names: Collection[str], keys: Mapping[str, object]) -> dict[str, object]:
    """The keywords of a function that takes these `names`. None leaves a key at its default."""
    for name in keys:
        if name not in names:
            advice = advice_for(name, names) or f"{nearest(name, names)} It takes {', '.join(names)}.".lstrip()
            raise UserError(f"{name[:100]!r} is not a setting of {function}. {advice}")
    hints = typing.get_type_hints(InferenceSettings)
    given = given_keywords(keys)
    return {name: typed_value(name, each, hints[name]) for name, each in given.items() if each.value is not None}


def read_request(model_or_run: str | os.PathLike[str], values: Mapping[str, object]) -> GenerationRequest:
    """`values` have their keys' types. A run supplies the defaults of some others."""
    if not isinstance(model_or_run, str | os.PathLike):
        raise UserError(
            f"The model must be a name or a folder, not {type(model_or_run).__name__}. Save a model that is in memory, "
            "and give its folder."
        )
    model = at_revision(model_or_run, typing.cast(str | None, values.get("revision")))
    run_settings, trained_on_chat = _read_run(model_folder(model, weights=False))
    settings = InferenceSettings.of(SimpleNamespace(**{**_defaults_from_run(run_settings, values), **values}))
    return GenerationRequest(model, settings, trained_on_chat)


def _read_run(folder: Path) -> tuple[Mapping[str, object], bool | None]:
    """A run's settings, and whether it trained through a chat template; nothing for any other model."""
    if (folder / MANIFEST).exists() and (folder / SETTINGS_FILE).exists():
        return read_json_object(folder / SETTINGS_FILE), read_manifest(folder).get("chat")
    steps = checkpoint_steps(folder)
    if steps:
        raise UserError(f"The run in {folder} has no final weights. Name a checkpoint, such as checkpoint-{steps[-1]}.")
    return {}, None


def _defaults_from_run(run_settings: Mapping[str, object], given: Mapping[str, object]) -> dict[str, object]:
    """A key that asks for another kind of search turns the run's beams off."""
    names = keys_with(InferenceSettings, Effect.FROM_RUN)
    defaults = {name: run_settings[name] for name in names if name in run_settings}
    if given.get("top_k", 1) != 1 or given.get("num_beams") == 1:
        defaults.pop("num_beams", None)
        defaults.pop("length_penalty", None)
    return defaults
