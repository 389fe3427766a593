"""Loads a model from a hub name, a Hugging Face folder, a PaddleNLP folder or one of our runs.

The steps are the same for every family: read the config, build the model, rename the stored weights, fill the model,
check that nothing is missing or left over, and take a digest. What differs is asked of the `ModelFamily`.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.peft import PrefixModelForCausalLM
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.model_utils import dtype_guard, no_init_weights

from paddle_trainers.adapters.lora import freeze_all_but_heads
from paddle_trainers.checkpoint.adapters.files import load_all
from paddle_trainers.checkpoint.adapters.index import is_adapter_folder
from paddle_trainers.checkpoint.adapters.lora_files import load_lora
from paddle_trainers.checkpoint.adapters.prefix_folder import is_prefix_folder, refuse_prefix
from paddle_trainers.checkpoint.adapters.wrapper_files import load_prefix
from paddle_trainers.checkpoint.digest import combined_digest
from paddle_trainers.checkpoint.manifest import check_weights
from paddle_trainers.checkpoint.model_folders import find_model, recorded_quantization, saved_heads
from paddle_trainers.checkpoint.task_layout import HEAD_FILE, with_own_head_names
from paddle_trainers.config.quantization import NF4, UNQUANTIZED, Quantization
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import declared_dtype, read_model_config, stored_quantization
from paddle_trainers.models.families import family_of, family_of_model
from paddle_trainers.models.family import LM_HEAD_WEIGHT, ModelFamily
from paddle_trainers.models.frozen.bitsandbytes import with_nf4_matrices
from paddle_trainers.models.frozen.quantize import NF4Matrix
from paddle_trainers.models.frozen.store import WeightStore
from paddle_trainers.models.head_spec import HeadSpec, heads_in, own_pooling
from paddle_trainers.models.hub import at_revision, commit_of, is_local, split_revision
from paddle_trainers.models.patches import patch_layer_norms
from paddle_trainers.models.tensors import all_weights, fill_with, unique_weights
from paddle_trainers.models.weights import NamedArray, StoredWeights, read_weights, sample_digest
from paddle_trainers.runners.task_model import TaskModel, with_heads

_IN_A_LAYER = re.compile(r"(^|\.)layers?\.")


def load_model(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    pretrained: bool = True,
    revision: str | None = None,
    frozen: bool = False,
    quantization: Quantization | str | None = None,
    **overrides: object,
) -> PretrainedModel | TaskModel | PrefixModelForCausalLM:
    """A PaddleNLP model, in evaluation mode, with every weight accounted for.

    An encoder, or a model that was saved with a task's head, comes as a `TaskModel`. A folder of LoRA weights or
    adapters gives its base model with those on it, and a prefix-tuning run gives a `PrefixModelForCausalLM`.

    With `pretrained=False` the weights are random, and the folder needs only config.json. `revision` is a branch, a tag
    or a commit of a model on the Hub, or of a local adapter's base.
    `overrides` are set on the config, as `use_flash_attention=True`.

    A `frozen` model is for LoRA, adapters, evaluation and generation. It computes the same, and on a CPU its matrices
    stay in bfloat16 if the files have them so; with `dtype="bfloat16"`, they are rounded to that in any case.

    `quantization` freezes it too, and holds its linear layers in 4 or 8 bits: "nf4", "weight_only_int8" or a
    `Quantization`. By default that is as the folder was trained or stored, and "none" gives the unquantized base of
    such a folder, which a QLoRA run keeps frozen.
    """
    if dtype not in ("float32", "float16", "bfloat16"):
        raise UserError(f"dtype must be float32, float16 or bfloat16, not {dtype!r}.")
    if not isinstance(quantization, Quantization | str | None):
        raise UserError(
            f'quantization must be "nf4", "weight_only_int8", "none" or a Quantization, not {quantization!r}.'
        )
    name = at_revision(name_or_path, revision)
    expand = quantization == UNQUANTIZED
    if isinstance(quantization, str):
        quantization = None if expand else Quantization(quantization)
    is_frozen = frozen or (expand and recorded_quantization(find_model(name)[0]) is not None)
    rounds = frozen and dtype == "bfloat16" and paddle.get_device() == "cpu"  # whose activations stay float32
    overrides["dtype"] = "float32" if rounds else dtype
    return _load(name, _Request(pretrained, is_frozen, quantization, expand, overrides, rounds))


def load_expanded(name: str, dtype: str) -> paddle.nn.Layer:
    """With every weight in `dtype`, however the folder was trained or stored."""
    refuse_prefix(find_model(name)[0])
    request = _Request(pretrained=True, frozen=False, quantization=None, expand=True, overrides={"dtype": dtype})
    return _load(name, request)


@dataclass(frozen=True)
class _Request:
    """The arguments of `load_model`."""

    pretrained: bool
    frozen: bool
    quantization: Quantization | None
    expand: bool  # whether to disregard the quantization that a folder records or has
    overrides: Mapping[str, object]
    rounds: bool = False  # whether a float32 model's frozen matrices are rounded to bfloat16


def _load(name_or_path: str | os.PathLike[str], request: _Request) -> paddle.nn.Layer:
    if not is_local(name_or_path):
        _check_before_download(name_or_path)
    folder, base_name = find_model(name_or_path, weights=request.pretrained)
    if base_name is not None:
        quantization = None if request.expand else request.quantization or recorded_quantization(folder)
        model = _add_adapters(_load(base_name, replace(request, pretrained=True, quantization=quantization)), folder)
        model.loaded_from = folder.resolve()
        return model

    model = _load_whole_model(folder, request)
    # With `base_digest`, this is how a LoRA result and a resumed run find and recognise the weights they started from.
    name, _ = split_revision(name_or_path)
    model.base_name = str(folder.resolve()) if is_local(name) else name
    model.loaded_from = folder.resolve()
    model.base_revision = commit_of(name_or_path)
    model.eval()
    return model


def _check_before_download(name: str | os.PathLike[str]) -> None:
    """Refuses what the config alone rules out, since the weights may be many gigabytes."""
    folder, base_name = find_model(name)
    if base_name is None:
        settings = read_model_config(folder)
        family = family_of(settings)
        family.check_loadable(folder, with_heads=family.is_task_model(settings), pretrained=False)


def _add_adapters(base: paddle.nn.Layer, folder: Path) -> paddle.nn.Layer:
    if is_adapter_folder(folder):
        return load_all(base, folder)
    if is_prefix_folder(folder):
        return load_prefix(base, folder)
    head_settings = saved_heads(folder)
    if head_settings:
        specs, active = heads_in({**base.config.to_dict(), **head_settings}, folder)
        base = with_heads(base, specs, active)
    return load_lora(base, folder)


def _load_whole_model(folder: Path, request: _Request) -> paddle.nn.Layer:
    settings = read_model_config(folder, request.overrides)  # which may call for another class
    family = family_of(settings)
    family.check_loadable(folder, with_heads=family.is_task_model(settings), pretrained=request.pretrained)
    quantization = None if request.expand else choose_quantization(folder, request.quantization)
    is_frozen = request.frozen or quantization is not None
    config = _config(settings, folder, request.overrides)

    config_says_tied = config.tie_word_embeddings
    stored = checked_weights(folder) if request.pretrained else None
    arrays = family.read_weights(stored, config) if stored else iter(())
    lazy = (is_frozen and family.is_supported) or (stored is not None and family.builds_lazily)
    model = _build(settings, config, folder, lazy=lazy, random=not (stored or lazy))
    if stored and isinstance(model, TaskModel):
        arrays = _with_head_weights(model, arrays, stored, saved_by_us=bool(settings.get("task_head")))

    is_prequantized = stored is not None and stored_quantization(folder) is not None
    store = WeightStore(
        model, frozen=is_frozen, quantization=quantization, prequantized=is_prequantized, rounds=request.rounds
    )
    # A run that took a stored head for the embedding, as its config said, has a digest without that head.
    undigested = [LM_HEAD_WEIGHT] if config_says_tied and family.is_decoder else []
    model.base_digest = _fill(store, arrays, folder, undigested) if stored else None
    if lazy and not stored:
        store.put_random(declared_dtype(folder))
    if is_frozen:
        freeze_all_but_heads(model)
        patch_layer_norms(model)
    return model


def checked_weights(folder: Path) -> StoredWeights:
    check_weights(folder)
    return StoredWeights.find(folder)


def empty_model(folder: Path) -> paddle.nn.Layer:
    """The model of a folder's config, with its layers and their shapes, and with no memory for its weights."""
    settings = read_model_config(folder)
    return _build(settings, _config(settings, folder, {"dtype": "float32"}), folder, lazy=True, random=False)


def choose_quantization(folder: Path, wanted: Quantization | None) -> Quantization | None:
    """What is `wanted`, or else what the folder's weights already have. Refuses what cannot be had."""
    stored = stored_quantization(folder)
    if stored and wanted not in (None, Quantization(NF4), stored):
        raise UserError(f"{folder} is already quantized, and not to {wanted}. Remove that, or use the original model.")
    settings = read_model_config(folder)
    if (wanted or stored) and not family_of(settings).is_supported:
        raise UserError(
            f"A {settings['model_type']!r} model cannot be quantized. Choose one of docs/reference/models.md."
        )
    return wanted or stored


def _config(settings: Mapping[str, Any], folder: Path, overrides: Mapping[str, object]) -> PretrainedConfig:
    family = family_of(settings)
    own = {"task_head": None} if family.is_task_model(settings) else {"architectures": [family.architecture]}
    translated = {"rope_scaling": settings.get("rope_scaling")} if overrides.get("rope_scaling") else {}
    return family.paddle_config(settings, folder, {**overrides, **translated, **own})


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


def _build(
    settings: Mapping[str, Any], config: PretrainedConfig, folder: Path, *, lazy: bool, random: bool
) -> paddle.nn.Layer:
    """Only `random` weights are drawn as the model's class says. `lazy` ones have no memory until each is filled."""
    family = family_of(settings)
    with dtype_guard(config.dtype), no_init_weights(not random), paddle.LazyGuard() if lazy else nullcontext():
        model = family.build(config)
    if not family.is_task_model(settings):
        return model
    specs, active = _stored_heads(settings, folder)
    return with_heads(TaskModel(model) if family.is_encoder else model, specs, active)


def _with_head_weights(
    model: TaskModel, arrays: Iterator[NamedArray], stored: StoredWeights, *, saved_by_us: bool
) -> Iterator[NamedArray]:
    is_our_run = saved_by_us and not stored.from_torch
    if not is_our_run:
        arrays = with_own_head_names(model, arrays, stored.from_torch)
    head_file = stored.folder / HEAD_FILE
    return chain(arrays, read_weights([head_file])) if head_file.exists() else arrays


def _fill(store: WeightStore, arrays: Iterable[NamedArray], folder: Path, undigested: list[str]) -> str:
    """Sets the model's weights, and returns their digest."""
    family = family_of_model(store.model)
    digests: dict[str, bytes] = {}

    def digested() -> Iterator[tuple[str, np.ndarray | NF4Matrix]]:
        for name, array in with_nf4_matrices(arrays, folder) if store.prequantized else arrays:
            digests[name] = sample_digest(array.packed if isinstance(array, NF4Matrix) else array)
            yield name, array

    targets = unique_weights(store.model)
    optional = [name for name in targets if family.is_optional(name)]
    left_over = fill_with(store.put, targets, digested(), folder, optional)
    _check_left_over(left_over, store.model, family, folder)
    return combined_digest({name: digests[name] for name in targets if name in digests and name not in undigested})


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
