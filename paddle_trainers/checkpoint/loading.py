"""Loads a model from a hub name, a Hugging Face folder, a PaddleNLP folder or one of our runs.

The steps are the same for every family: read the config, build the model, rename the stored weights, fill the model,
check that nothing is missing or left over, and take a digest. What differs is asked of the `ModelFamily`.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.model_utils import dtype_guard, no_init_weights

from paddle_trainers.checkpoint.adapters.files import load_all
from paddle_trainers.checkpoint.adapters.index import is_adapter_folder
from paddle_trainers.checkpoint.adapters.lora_files import load_lora
from paddle_trainers.checkpoint.model_folders import find_model, saved_heads
from paddle_trainers.checkpoint.task_layout import HEAD_FILE, with_own_head_names
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import read_model_config
from paddle_trainers.models.families import family_of
from paddle_trainers.models.family import LM_HEAD_WEIGHT, ModelFamily
from paddle_trainers.models.head_spec import HeadSpec, heads_in, own_pooling
from paddle_trainers.models.hub import at_revision, commit_of, is_local, split_revision
from paddle_trainers.models.tensors import all_weights, fill, unique_weights
from paddle_trainers.models.weights import NamedArray, StoredWeights, read_weights, sample_digest
from paddle_trainers.runners.task_model import TaskModel, with_heads

_IN_A_LAYER = re.compile(r"(^|\.)layers?\.")


def load_model(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    pretrained: bool = True,
    revision: str | None = None,
    **overrides: object,
) -> PretrainedModel | TaskModel:
    """A PaddleNLP model, in evaluation mode, with every weight accounted for.

    An encoder, or a model that was saved with a task's head, comes as a `TaskModel`. A folder of LoRA weights or
    adapters gives its base model with those on it. With `pretrained=False` the weights are random, and the folder needs
    only config.json. `revision` is a branch, a tag or a commit of a model on the Hub, or of a local adapter's base.
    `overrides` are set on the config, as `use_flash_attention=True`.
    """
    return _load(at_revision(name_or_path, revision), dtype, pretrained, overrides)


def _load(
    name_or_path: str | os.PathLike[str], dtype: str, pretrained: bool, overrides: Mapping[str, object]
) -> paddle.nn.Layer:
    folder, base_name = find_model(name_or_path, weights=pretrained)
    if base_name is not None:
        return _add_adapters(_load(base_name, dtype, True, overrides), folder)
    if dtype not in ("float32", "float16", "bfloat16"):
        raise UserError(f"dtype must be float32, float16 or bfloat16, not {dtype!r}.")

    model = _load_whole_model(folder, pretrained, {**overrides, "dtype": dtype})
    # With `base_digest`, this is how a LoRA result and a resumed run find and recognise the weights they started from.
    name, _ = split_revision(name_or_path)
    model.base_name = str(folder.resolve()) if is_local(name) else name
    model.base_revision = commit_of(name_or_path)
    model.eval()
    return model


def _add_adapters(base: paddle.nn.Layer, folder: Path) -> paddle.nn.Layer:
    if is_adapter_folder(folder):
        return load_all(base, folder)
    head_settings = saved_heads(folder)
    if head_settings:
        specs, active = heads_in({**base.config.to_dict(), **head_settings}, folder)
        base = with_heads(base, specs, active)
    return load_lora(base, folder)


def _load_whole_model(folder: Path, pretrained: bool, overrides: Mapping[str, object]) -> paddle.nn.Layer:
    settings = read_model_config(folder)
    family = family_of(settings)
    is_task_model = family.is_task_model(settings)
    family.check_loadable(folder, with_heads=is_task_model, pretrained=pretrained)
    if is_task_model:
        specs, active = _stored_heads(settings, folder)
        overrides = {**overrides, "task_head": None}
    else:
        overrides = {**overrides, "architectures": [family.architecture]}
    config = family.paddle_config(settings, folder, overrides)

    config_says_tied = config.tie_word_embeddings
    stored = StoredWeights.find(folder) if pretrained else None
    arrays = family.read_weights(stored, config) if stored else iter(())
    model = _build(family, config, random=not pretrained)
    if is_task_model:
        model = with_heads(TaskModel(model) if family.is_encoder else model, specs, active)
        if stored:
            arrays = _with_head_weights(model, arrays, stored, saved_by_us=bool(settings.get("task_head")))
    # A run that took a stored head for the embedding, as its config said, has a digest without that head.
    undigested = [LM_HEAD_WEIGHT] if config_says_tied and family.is_decoder else []
    model.base_digest = _fill(model, family, arrays, folder, undigested) if stored else None
    return model


def _stored_heads(settings: Mapping[str, Any], folder: Path) -> tuple[dict[str, HeadSpec], str]:
    """The folder's heads, and the active one's name. A sentence-transformers model gets its own pooling as one."""
    specs, active = heads_in(settings, folder)
    if specs:
        return specs, active
    try:
        pooling = own_pooling(folder)
    except UserError:  # which matters only to the embedding task, and is raised there
        pooling = None
    if pooling:
        specs = {active: HeadSpec.usual(settings, "embedding", pooling=pooling)}
    return specs, active


def _build(family: ModelFamily, config: PretrainedConfig, *, random: bool) -> PretrainedModel:
    """Unless they are to stay `random`, no time is spent on drawing the weights, and no memory until each is filled."""
    lazy = paddle.LazyGuard() if family.builds_lazily and not random else nullcontext()
    with dtype_guard(config.dtype), no_init_weights(not random), lazy:
        return family.build(config)


def _with_head_weights(
    model: TaskModel, arrays: Iterator[NamedArray], stored: StoredWeights, *, saved_by_us: bool
) -> Iterator[NamedArray]:
    is_our_run = saved_by_us and not stored.from_torch
    if not is_our_run:
        arrays = with_own_head_names(model, arrays, stored.from_torch)
    head_file = stored.folder / HEAD_FILE
    return chain(arrays, read_weights([head_file])) if head_file.exists() else arrays


def _fill(
    model: paddle.nn.Layer, family: ModelFamily, arrays: Iterable[NamedArray], folder: Path, undigested: list[str]
) -> str:
    """Sets the model's weights, and returns their digest."""
    digests: dict[str, bytes] = {}

    def digested() -> Iterator[NamedArray]:
        for name, array in arrays:
            digests[name] = sample_digest(array)
            yield name, array

    targets = unique_weights(model)
    optional = [name for name in targets if family.is_optional(name)]
    left_over = fill(targets, digested(), folder, optional)
    _check_left_over(left_over, model, family, folder)
    in_order = [digests[name] for name in sorted(targets) if name in digests and name not in undigested]
    return hashlib.sha256(b"".join(in_order)).hexdigest()[:16]


def _check_left_over(names: list[str], model: paddle.nn.Layer, family: ModelFamily, folder: Path) -> None:
    """A weight of a layer shows that the config is another model's. Any other belongs to a head that is not used."""
    own_names = all_weights(model)  # with the second name of a tied weight
    unused = [name for name in names if name not in own_names and not family.is_ignored(name)]
    misplaced = [name for name in unused if family.is_encoder_decoder or _IN_A_LAYER.search(name)]
    if misplaced:
        raise UserError(
            f"{folder} holds {misplaced[0]}, for which its config.json has no place. Use files that belong together."
        )
    # A task model's files usually hold the head that it was pretrained with.
    if unused and not isinstance(model, TaskModel):
        notice(f"{folder} holds weights that the model does not use: {', '.join(unused[:3])}.")
