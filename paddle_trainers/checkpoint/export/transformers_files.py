"""Writes a model's weights and config as transformers reads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory

from paddle_trainers.checkpoint.task_layout import HEAD_FILE, torch_class_name, torch_head_layers, torch_head_names
from paddle_trainers.config.tasks import PROBLEM_TYPES
from paddle_trainers.console import notice
from paddle_trainers.framework import paddle
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.family import LM_HEAD_WEIGHT, ExportedWeight
from paddle_trainers.models.head_spec import describe_heads, write_pooling
from paddle_trainers.models.tensors import peek, to_array, unique_weights
from paddle_trainers.models.weights import GENERATION_CONFIG_FILE, MODEL_FILES, write_weights
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.storage import write_json

SHARD_BYTES = 4 * 2**30


def rounded(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    """The values that the files hold of this weight."""
    return array.astype(dtype)


def write_transformers(
    model: paddle.nn.Layer, folder: Path, token_ids: Mapping[str, Any] | None = None, dtype: str | None = None
) -> None:
    """The weights and config.json of any model that `load_model` gives, in `dtype` or else in the model's own.

    `token_ids` win over those of its config. Of a task model's heads, the active one is written.
    """
    family = family_of_model(model)
    config = model.config
    dtype = dtype or config.dtype
    family.check_exportable(config.to_dict())
    if isinstance(model, TaskModel):
        architecture = torch_class_name(model)
        weights = _task_model_weights(model, architecture)
        tied = config.tie_word_embeddings if model.lm_head is None else LM_HEAD_WEIGHT not in unique_weights(model)
        task_settings = _task_settings(model)
        _write_head_files(model, folder)
    else:
        architecture = family.architecture
        weights = family.to_torch_layout(unique_weights(model), architecture)
        tied = LM_HEAD_WEIGHT not in weights
        task_settings = {}
    _write_shards(weights, folder, np.dtype(dtype))

    settings = {"architectures": [architecture], **family.torch_settings(config, tied), "torch_dtype": dtype}
    write_json(folder / "config.json", {**settings, **task_settings, **(token_ids or {})})
    generation_settings = family.generation_settings(config)
    if generation_settings:
        write_json(folder / GENERATION_CONFIG_FILE, generation_settings)


def _write_shards(weights: dict[str, ExportedWeight], folder: Path, dtype: np.dtype) -> None:
    """A file at a time, since transposing and writing each make a copy."""
    split = split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda weight: int(weight.tensor.size) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for filename, names in split.filename_to_tensors.items():
        arrays = {}
        for name in names:
            array = peek(weights[name].tensor)
            arrays[name] = np.asarray(array.T if weights[name].transposed else array, dtype, order="C")
        write_weights(folder / filename, arrays, "pt")
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / f"{MODEL_FILES[0]}.index.json", index)


def _task_model_weights(model: TaskModel, architecture: str) -> dict[str, ExportedWeight]:
    """The weights that this class of transformers has."""
    family = family_of_model(model)
    weights = unique_weights(model)
    kept = {name: tensor for name, tensor in weights.items() if name.startswith(f"{family.backbone_name}.")}
    if family.is_encoder:
        # Only the backbone's own class keeps the pooler. Where a classifier has one, it is the head's first layer.
        keeps_pooler = architecture == f"{family.class_prefix}Model" and model.backbone.pooler.is_trained
        kept = {name: tensor for name, tensor in kept.items() if keeps_pooler or ".pooler." not in name}
    if model.lm_head is not None and architecture == family.architecture and LM_HEAD_WEIGHT in weights:
        kept[LM_HEAD_WEIGHT] = weights[LM_HEAD_WEIGHT]

    exported = family.to_torch_layout(kept, architecture)
    for name, torch_name in torch_head_names(model).items():
        exported[torch_name] = ExportedWeight(weights[name], transposed=weights[name].ndim == 2)
    return exported


def _task_settings(model: TaskModel) -> dict[str, Any]:
    """What a task model adds to its family's part of config.json."""
    settings: dict[str, Any] = {}
    if model.causal:
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            settings[key] = getattr(model.config, key)
    if not model.heads:
        return settings
    spec = model.head.spec
    settings["task_head"] = describe_heads({model.active_head: spec}, model.active_head)
    if spec.kind in (*PROBLEM_TYPES, "tagging"):
        labels = spec.labels or ("LABEL_0",)
        settings["id2label"] = dict(enumerate(labels))
        settings["label2id"] = {label: number for number, label in enumerate(labels)}
        settings["problem_type"] = PROBLEM_TYPES.get(spec.kind)
    return settings


def _write_head_files(model: TaskModel, folder: Path) -> None:
    """For a head that transformers has no class for."""
    if torch_head_layers(model) is None:
        weights = unique_weights(model)
        names = [name for name in weights if name.startswith(f"heads.{model.active_head}.")]
        write_weights(folder / HEAD_FILE, {name: to_array(weights[name]) for name in names})
        notice(f"transformers has no class for this head, so it loads the backbone. The head is {HEAD_FILE}.")
    if model.heads and model.head.spec.kind == "embedding":
        write_pooling(folder, model.head.spec.pooling, model.config.hidden_size)
