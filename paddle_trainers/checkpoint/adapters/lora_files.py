"""Describes the LoRA of `add_lora` for its folder, and puts a folder's LoRA on a model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.adapters.layer_names import modules_named
from paddle_trainers.adapters.lora import (
    adapter_weights,
    attach_lora,
    check_takes_lora,
    is_base_weight,
    lora_config_of,
    lora_layers,
    possible_targets,
    whole_weights,
    widen,
)
from paddle_trainers.adapters.token_rows import put_rows, token_rows_of
from paddle_trainers.adapters.vocabulary import HEAD, is_tied, resize, table_rows, tables_of, untie
from paddle_trainers.adapters.wrappers import is_stacked
from paddle_trainers.checkpoint.adapters import lora_folder
from paddle_trainers.checkpoint.adapters.prefix_folder import refuse_prefix
from paddle_trainers.checkpoint.manifest import check_weights
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.family import LM_HEAD_WEIGHT
from paddle_trainers.models.frozen.layers import quantization_record
from paddle_trainers.models.hub import at_revision
from paddle_trainers.models.tensors import fill

Arrays = dict[str, np.ndarray]
BASE_ATTRIBUTES = ("base_name", "base_revision", "base_digest")  # what a loaded model knows of its first weights


def base_name_of(model: paddle.nn.Layer) -> str | None:
    """None where that model and the saved weights together would not be the one that was trained."""
    return None if is_stacked(model) else getattr(model, "base_name", None)


def base_record(model: paddle.nn.Layer) -> dict[str, Any]:
    """The keys by which a folder of added weights finds and recognises the model that they belong on."""
    return {
        "base_model_name_or_path": base_name_of(model),
        "revision": getattr(model, "base_revision", None),
        "base_digest": getattr(model, "base_digest", None),
        **quantization_record(model),
    }


def check_base(model: paddle.nn.Layer, settings: Mapping[str, Any], folder: Path) -> None:
    digest = getattr(model, "base_digest", None)
    if digest and settings.get("base_digest") not in (None, digest):
        raise UserError(
            f"The adapter in {folder} was trained on other weights than {model.base_name} holds now. "
            f"Use the model that it was trained on: {_base_in(settings)}, as it was then."
        )


def lora_config(model: paddle.nn.Layer) -> dict[str, Any]:
    """The content of lora_config.json. Keys that plain LoRA has no use for appear only when they are set."""
    config = lora_config_of(model)
    assert config is not None
    settings = {"format_version": lora_folder.FORMAT_VERSION, **base_record(model)}
    task_head = getattr(getattr(model, "config", None), "task_head", None)
    if task_head:
        settings["task_head"] = task_head
    settings |= {
        "r": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": config.dropout,
        "rslora": config.rslora,
        "lora_plus_scale": config.plus_scale,
        "target_modules": [re.escape(path) for path in config.target_modules],
    }
    rows = token_rows_of(model)
    optional = {
        "use_dora": config.use_dora,
        "rank_pattern": config.rank_pattern,
        "alpha_pattern": config.alpha_pattern,
        "trainable_modules": [re.escape(name) for name, each in whole_weights(model).items() if not each.stop_gradient],
        "trainable_token_indices": {path: layer.ids for path, layer in rows.items()},
        "untied": getattr(model, "is_untied_by_lora", False),
    }
    return settings | {key: value for key, value in optional.items() if value}


def load_lora(model: paddle.nn.Layer, folder: Path) -> paddle.nn.Layer:
    """Puts the folder's adapter on the model, ready to be trained further; returns the model."""
    settings = _checked_settings(folder)
    check_base(model, settings, folder)
    arrays = lora_folder.read_arrays(folder, model)
    layer_names = lora_folder.layer_names(folder, model, arrays)
    config = lora_folder.parse_config(folder, settings, layer_names)
    if not config.target_modules:
        raise UserError(f"{folder} holds no LoRA weights. Name the folder of a LoRA run.")
    check_takes_lora(model)
    _check_layers(model, layer_names, settings, folder)

    token_ids = _token_ids(model, settings, folder)
    is_resized = _resize_tables(model, arrays, token_ids)
    _untie_tables(model, settings, arrays)
    trained_whole = _trained_whole(model, settings, arrays)
    _set_base_weights(model, arrays, trained_whole, folder, is_resized=is_resized)
    attach_lora(model, config, trained_whole=trained_whole)
    _put_rows(model, token_ids, arrays)

    added = {name: tensor for name, tensor in adapter_weights(model).items() if not is_base_weight(name)}
    unused = fill(added, ((name, array) for name, array in arrays.items() if not is_base_weight(name)), folder)
    if unused:
        raise _no_lora_weight(folder, unused[0])
    return model


def stored_lora_size(model: paddle.nn.Layer, folder: Path) -> int:
    """How many weights `load_lora` would train, without those of heads. It reads only the model's shapes."""
    settings = _checked_settings(folder)
    arrays = lora_folder.read_arrays(folder, model, mapped=True)
    added = [name for name in arrays if not is_base_weight(name) and not name.startswith("heads.")]
    return sum(arrays[name].size for name in (*added, *_trained_whole(model, settings, arrays)))


def _checked_settings(folder: Path) -> Mapping[str, object]:
    refuse_prefix(folder)
    if not lora_folder.is_lora_folder(folder):
        raise UserError(
            f"{folder} is not a LoRA folder: it has neither {lora_folder.CONFIG_FILE} nor "
            f"{lora_folder.PEFT_CONFIG_FILE}."
        )
    check_weights(folder)
    return lora_folder.read_settings(folder)


def _base_in(settings: Mapping[str, Any]) -> str:
    return at_revision(str(settings.get("base_model_name_or_path")), settings.get("revision"))


def _check_layers(
    model: paddle.nn.Layer, layer_names: Mapping[str, str], settings: Mapping[str, Any], folder: Path
) -> None:
    possible = possible_targets(model)
    own_paths = {path for path, _ in model.named_sublayers()}
    for path, name in layer_names.items():
        if path not in own_paths:
            raise UserError(
                f"{folder} has LoRA for {name}, and the model has no such layer. Use the model that it was trained on: "
                f"{_base_in(settings)}."
            )
        if path not in possible:
            raise UserError(
                f"{folder} has LoRA for {name}, which takes none here. Merge it with the tool that made it."
            )


def _no_lora_weight(folder: Path, name: str) -> UserError:
    return UserError(f"{folder} holds {name}, which is no LoRA weight. Merge it with the tool that made it.")


def _token_ids(model: paddle.nn.Layer, settings: Mapping[str, Any], folder: Path) -> dict[str, list[int]]:
    """`trainable_token_indices` by table. A plain list is the embedding's."""
    given = settings.get("trainable_token_indices")
    if not given:
        return {}
    family = family_of_model(model)
    tables = list(tables_of(model))
    by_name = given if isinstance(given, dict) else {"embed_tokens": given}
    by_path = {}
    for name, ids in by_name.items():
        paths = [path for path in tables if path.endswith(name) or family.torch_name(path).endswith(name)]
        if len(paths) != 1 or not isinstance(ids, list) or not all(type(index) is int for index in ids):
            raise UserError(
                f"{folder} has trainable_token_indices for {name}, and only lists of ids for a decoder's embedding or "
                "head are supported. Merge it with the tool that made it."
            )
        by_path[paths[0]] = ids
    return by_path


def _put_rows(model: paddle.nn.Layer, token_ids: dict[str, list[int]], arrays: Arrays) -> None:
    """A tied head shares the embedding's rows unless the folder has others for it. peft may store shared ones twice."""
    embedding = next(iter(tables_of(model)), "")
    shared = is_tied(model) and embedding in token_ids and HEAD not in lora_layers(model)
    if shared and f"{HEAD}.token_rows" in arrays:
        has_same_ids = token_ids.get(HEAD) in (None, token_ids[embedding])
        shared = has_same_ids and np.array_equal(
            arrays[f"{HEAD}.token_rows"], arrays.get(f"{embedding}.token_rows", [])
        )
    if shared:
        arrays.pop(f"{HEAD}.token_rows", None)
        token_ids = {**token_ids, HEAD: token_ids[embedding]}
    put_rows(model, token_ids, shared=shared)


def _resize_tables(model: paddle.nn.Layer, arrays: Arrays, token_ids: Mapping[str, list[int]]) -> bool:
    """Gives the model as many tokens as the adapter has, and says whether it had another number.

    They may be fewer: `resize_token_embeddings(len(tokenizer))` cuts off the spare rows of a table such as Qwen's.
    """
    stored_sizes = [
        arrays[f"{path}.weight"].shape[-1 if path == HEAD else 0]
        for path in tables_of(model)
        if f"{path}.weight" in arrays
    ]
    needed_sizes = [index + 1 for ids in token_ids.values() for index in ids]
    if not (stored_sizes or needed_sizes):
        return False
    size = max((stored_sizes or [model.config.vocab_size]) + needed_sizes)
    if size == model.config.vocab_size:
        return False
    resize(model, size)
    return True


def _untie_tables(model: paddle.nn.Layer, settings: Mapping[str, Any], arrays: Arrays) -> None:
    """Unties the tables if the adapter's differ. If they stay tied, `arrays` keeps one for both."""
    if not is_tied(model):
        return
    tables = tables_of(model)
    embedding_weight = f"{next(iter(tables))}.weight"
    embedding = arrays.get(embedding_weight)
    head = arrays.get(LM_HEAD_WEIGHT)
    # peft trains a copy of each table in modules_to_save, and the other table keeps the old weights.
    copies = [layer for layer in _saved_modules(model, settings) if layer in tables.values()]
    are_equal = embedding is not None and head is not None and np.array_equal(embedding, head.T)
    has_lora = any(f"{path}.lora_A" in arrays for path in tables)
    if settings.get("untied") or (copies and (has_lora or not are_equal)):
        untie(model)
        model.is_untied_by_lora = True
    elif head is not None:
        arrays[embedding_weight] = arrays.pop(LM_HEAD_WEIGHT).T


def _saved_modules(model: paddle.nn.Layer, settings: Mapping[str, Any]) -> list[paddle.nn.Layer]:
    """The layers of peft's `modules_to_save`, which may also list names that the model lacks."""
    return modules_named(model, settings.get("modules_to_save") or (), required=False)


def _trained_whole(model: paddle.nn.Layer, settings: Mapping[str, Any], arrays: Arrays) -> list[str]:
    """The base model's weights that the adapter trained, by peft's key or by PaddleNLP's."""
    saved = {id(parameter) for layer in _saved_modules(model, settings) for parameter in layer.parameters()}
    patterns = settings.get("trainable_modules") or ()
    return [
        name
        for name, parameter in model.named_parameters()
        if name in arrays and is_base_weight(name)
        if id(parameter) in saved or any(re.fullmatch(pattern, name) for pattern in patterns)
    ]


def _set_base_weights(
    model: paddle.nn.Layer, arrays: Arrays, trained_whole: list[str], folder: Path, *, is_resized: bool
) -> None:
    """Beside the weights that were trained whole, a folder may hold frozen tables. peft often saves them unchanged."""
    tables = {f"{path}.weight": path for path in tables_of(model)}
    changed = {}
    for name, array in arrays.items():
        if name in tables and name not in trained_whole:
            stored = table_rows(tables[name], tables_of(model)[tables[name]])
            if np.array_equal(stored, array.T if name == LM_HEAD_WEIGHT else array) and not is_resized:
                continue
        elif not is_base_weight(name):
            continue
        elif name not in trained_whole:
            raise _no_lora_weight(folder, name)
        changed[name] = array
    widen(model, list(changed))
    weights = {name: parameter for name, parameter in model.named_parameters() if name in changed}
    fill(weights, changed.items(), folder)
    for parameter in weights.values():
        parameter.is_changed = True
