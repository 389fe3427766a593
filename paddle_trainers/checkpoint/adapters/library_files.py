"""Reads the safetensors folders of the `adapters` library: one adapter, head or fusion, or a folder of such.

Imports no Paddle.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paddle_trainers.adapters.composition import Fuse
from paddle_trainers.adapters.sites import ATTENTION, FEED_FORWARD, lora_weight_name, site_name
from paddle_trainers.checkpoint.adapters.saved import SavedAdapters, SavedHead, SavedModule
from paddle_trainers.config.adapter_types import AdapterConfig, BottleneckConfig, FusionConfig, LoraConfig, check_name
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import family_of, family_of_model
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.weights import NamedArray, read_weights, weight_files
from paddle_trainers.storage import read_json_object

if TYPE_CHECKING:
    from paddle.nn import Layer

_TESTED_RELEASE = "1.3"
_HEAD_CONFIG = "head_config.json"
_FUSION_CONFIG = "adapter_fusion_config.json"
# Each config file, and its weights.
_WEIGHTS_FILES = {
    "adapter_config.json": "adapter.safetensors",
    _HEAD_CONFIG: "model_head.safetensors",
    _FUSION_CONFIG: "model_adapter_fusion.safetensors",
}
# The library's options that we compute for one value only.
_FIXED_OPTIONS: dict[type[AdapterConfig], dict[str, object]] = {
    BottleneckConfig: {
        "original_ln_after": True,
        "residual_before_ln": True,
        "adapter_residual_before_ln": False,
        "cross_adapter": False,
        "phm_layer": False,
        "stochastic_depth": False,
        "inv_adapter": None,
        "architecture": None,
    },
    FusionConfig: {"key": True, "query": True, "query_before_ln": False, "residual_before": False},
    LoraConfig: {"composition_mode": "add", "use_gating": False, "vera_d": None, "vera_b": None, "use_dora": False},
}
# From the library's head_type to our kind.
_HEAD_KINDS = {
    "classification": "single_label",
    "multilabel_classification": "multi_label",
    "question_answering": "span",
    "tagging": "tagging",
    "multiple_choice": "multiple_choice",
}
# The name of a bottleneck's or a fusion's weight, such as
#     bert.encoder.layer.3.attention.output.adapters.NAME.adapter_down.0.bias
#     transformer.decoder.block.3.layer.2.adapter_fusion_layer.NAME.query.weight
_SITE_WEIGHT = re.compile(
    r"""
    (?:.*?\.)?(?:layer|layers|block)\.(?P<layer>\d+)\.
    (?P<sublayer>(?=attention|output|layer\.|\w+_adapters).*?)
    \b(?:adapters|adapter_fusion_layer)\.[^.]+\.
    (?:adapter_)?(?P<part>[a-z_]+)(?:\.\d+)?
    \.?(?P<kind>\w*)
    """,
    re.VERBOSE,
)


def config_files(folder: Path) -> list[Path]:
    """Members before fusions. peft's config has the same name as an adapter's, and other content."""
    for subfolders in ("", "*/"):
        candidates = [path for name in _WEIGHTS_FILES for path in sorted(folder.glob(subfolders + name))]
        found = [path for path in candidates if "config" in read_json_object(path)]
        if found:
            return found
    return []


def read_library_folder(folder: Path, model: Layer | None) -> SavedAdapters:
    """`model` is needed only once the weights are read."""
    saved = SavedAdapters(folder, None, {}, from_library=True)
    for path in config_files(folder):
        record = read_json_object(path)
        try:
            _add_record(saved, path, record, model)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore it from its source.") from error
        version = str(record.get("version")).removeprefix("adapters.")
        if not version.startswith(f"{_TESTED_RELEASE}."):
            notice(f"{folder} is from release {version} of the adapters library. {_TESTED_RELEASE} is the tested one.")
    return saved


def _add_record(saved: SavedAdapters, path: Path, record: Mapping[str, Any], model: Layer | None) -> None:
    saved.base_name = record.get("model_name") or saved.base_name
    saved.backbone |= {key: record[key] for key in ("model_type", "hidden_size") if record.get(key)}
    if path.name != _HEAD_CONFIG:
        name = check_name(record["name"], f"an adapter or a fusion in {path}")
        saved.modules[name] = _read_module(path, record, model)
        saved.active = name
        return
    spec = _head_spec(path, record)
    if spec is not None:
        name = check_name(record["name"], f"the head in {path}")
        saved.heads[name] = SavedHead(spec, partial(_head_arrays, path, name))
        saved.active_head = name


def _require_fixed(path: Path, options: Mapping[str, Any], fixed: Mapping[str, object]) -> None:
    for key, value in fixed.items():
        if options.get(key, value) != value:
            raise UserError(
                f"{path} sets {key}={options[key]!r}, which is not offered. Use the adapters library for it."
            )


def _config(path: Path, options: Mapping[str, Any], config_class: type[AdapterConfig]) -> AdapterConfig:
    _require_fixed(path, options, _FIXED_OPTIONS[config_class])
    known = [option.name for option in fields(config_class)]
    return config_class(**{name: options[name] for name in known if name in options})


def _read_module(path: Path, record: Mapping[str, Any], model: Layer | None) -> SavedModule:
    options = dict(record["config"])
    if path.name == _FUSION_CONFIG:
        members = record.get("adapter_names") or record["name"].split(",")
        options["regularization"] = options["value"] and options["regularization"]
        config = _config(path, options, FusionConfig)
        return SavedModule(config, partial(_site_arrays, path, model), Fuse(*members, name=record["name"]))

    if options.get("architecture") == "lora":
        model_type = record["model_type"]
        targets = [name.rpartition(".")[0] for name, _ in _lora_arrays_by_path(path, model_type)]
        options["target_modules"] = list(dict.fromkeys(targets))
        options["rank"] = options["r"]
        return SavedModule(_config(path, options, LoraConfig), partial(_lora_arrays, path, model_type))

    if options.get("architecture") == "bottleneck":
        options["architecture"] = None
    options["original_ln_before"] = options.get("original_ln_before", False) and not options.get("is_parallel")
    return SavedModule(_config(path, options, BottleneckConfig), partial(_site_arrays, path, model))


def _head_spec(path: Path, record: Mapping[str, Any]) -> HeadSpec | None:
    options = record["config"] or {}
    kind = _HEAD_KINDS.get(options.get("head_type", ""))
    if kind is None:
        notice(f"The head in {path.parent} is of a type that is not read. The model keeps its own.")
        return None
    depth = options["layers"]
    _require_fixed(path, options, {"use_pooler": False})
    if depth > 1:
        _require_fixed(path, options, {"activation_function": "tanh"})

    label_ids = options.get("label2id") or {str(number): number for number in range(options.get("num_labels") or 0)}
    labels = [re.sub(r"^LABEL_(?=\d+$)", "", name) for name in sorted(label_ids, key=lambda name: label_ids[name])]
    if kind == "single_label" and len(labels) == 1:
        kind = "regression"
    if kind not in ("single_label", "multi_label", "tagging"):
        labels = []
    return HeadSpec.usual(record, kind, labels=labels, depth=depth, bias=options.get("bias", True))


def _stored_arrays(config_path: Path) -> dict[str, np.ndarray]:
    file_name = _WEIGHTS_FILES[config_path.name]
    return dict(read_weights(weight_files(config_path.parent, (file_name,))))


def _site_arrays(path: Path, model: Layer | None) -> Iterator[NamedArray]:
    assert model is not None
    arrays = _stored_arrays(path)
    encoder_layers = family_of_model(model).encoder_layer_count(model.config)
    for key, array in arrays.items():
        match = _SITE_WEIGHT.fullmatch(key)
        if match is None:
            yield key, array  # which the loader reports as having no place
            continue
        layer = int(match["layer"])
        if "decoder" in key.split(".")[:2]:
            layer += encoder_layers
        sublayer = ATTENTION if match["sublayer"].startswith(("attention", "layer.0")) else FEED_FORWARD

        part = match["part"]
        kind = match["kind"]  # weight or bias; empty for the scaling
        weight = arrays.get(f"{key.removesuffix(kind)}weight")
        if part == "down" and weight is not None and weight.ndim == 1:
            part = "norm_before"  # which the library also holds as the first step of adapter_down
        parameter = f"{part}_{kind}" if kind else part
        yield f"{site_name(layer, sublayer)}.{parameter}", array.T


def _lora_arrays_by_path(path: Path, model_type: str) -> Iterator[NamedArray]:
    """Each matrix under its path in our backbone."""
    family = family_of({"model_type": model_type})
    for key, array in _stored_arrays(path).items():
        # The library calls a backbone "transformer" where transformers gives it no name.
        torch_layer = key.partition(".loras.")[0].removeprefix("transformer.")
        layer = family.paddle_name(torch_layer).removeprefix(f"{family.backbone_name}.")
        matrix = key.rpartition(".")[2]
        yield f"{layer}.{matrix}", array.T


def _lora_arrays(path: Path, model_type: str) -> Iterator[NamedArray]:
    for name, array in _lora_arrays_by_path(path, model_type):
        yield lora_weight_name(name), array


def _head_arrays(path: Path, name: str) -> Iterator[NamedArray]:
    """Linear layers are numbered among dropouts and activations. The file also has heads whose names start alike."""
    arrays = {}
    for key, array in _stored_arrays(path).items():
        if key.startswith(f"heads.{name}."):
            *_, position, kind = key.split(".")
            arrays[position, kind] = array
    positions = sorted({position for position, _ in arrays}, key=lambda digits: (len(digits), digits))
    for (position, kind), array in arrays.items():
        yield f"layers.{positions.index(position)}.{kind}", array.T
