"""Reads the safetensors folders of the `adapters` library: one adapter, head or fusion, or a folder of such."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.adapters.composition import Fuse
from paddle_trainers.adapters.sites import ATTENTION, FEED_FORWARD, site_name
from paddle_trainers.checkpoint.adapters.saved import Saved, SavedPart
from paddle_trainers.config.adapter_types import BottleneckConfig, FusionConfig, LoraConfig, check_name
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.models.encoders import paddle_name
from paddle_trainers.models.families import ENCODERS
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.weights import read_weights, weight_files
from paddle_trainers.storage import read_json_object

# Each config file, and its weights.
_FILES = {
    "adapter_config.json": "adapter.safetensors",
    "head_config.json": "model_head.safetensors",
    "adapter_fusion_config.json": "model_adapter_fusion.safetensors",
}
_CHECKED_RELEASE = "1.3"
# The options that we compute for one value only.
_FIXED: dict[type, dict[str, Any]] = {
    BottleneckConfig: {
        **dict.fromkeys(("original_ln_after", "residual_before_ln"), True),
        **dict.fromkeys(("adapter_residual_before_ln", "cross_adapter", "phm_layer", "stochastic_depth"), False),
        **{"inv_adapter": None, "architecture": None},
    },
    FusionConfig: {"key": True, "query": True, "query_before_ln": False, "residual_before": False},
    LoraConfig: {"composition_mode": "add", "use_gating": False, "vera_d": None, "vera_b": None, "use_dora": False},
}
_HEAD_KINDS = {
    **{"classification": "single_label", "multilabel_classification": "multi_label", "question_answering": "span"},
    **{"tagging": "tagging", "multiple_choice": "multiple_choice"},
}
_PLACE = re.compile(r"(?:.*\.)?(?:layer|layers|block)\.(\d+)\.(?=attention|output|layer\.|\w+_adapters)(.*)")
_WEIGHT = re.compile(r"(.*?)\b(?:adapters|adapter_fusion_layer)\.[^.]+\.(?:adapter_)?([a-z_]+)(?:\.\d+)?\.?(\w*)")


def config_files(folder: Path) -> list[Path]:
    """Members before fusions. peft's config has the same name as an adapter's, and other content."""
    for pattern in ("", "*/"):
        found = [path for name in _FILES for path in sorted(folder.glob(pattern + name))]
        if found := [path for path in found if "config" in read_json_object(path)]:
            return found
    return []


def _arrays(path: Path) -> dict[str, np.ndarray]:
    return dict(read_weights(weight_files(path.parent, (_FILES[path.name],))))


def _site_arrays(path: Path, model: Any) -> Iterator[tuple[str, np.ndarray]]:
    arrays = _arrays(path)
    before_decoder = getattr(model.config, "encoder_layers" if model.config.model_type == "bart" else "num_layers", 0)
    for key, array in arrays.items():
        place = _PLACE.fullmatch(re.sub(r"(block\.\d+\.layer)\.", r"\1.n", key))
        if not (place and (found := _WEIGHT.fullmatch(place[2]))):
            yield key, array
            continue
        where, layer, kind = found.groups()
        if layer == "down" and arrays.get(f"{key.removesuffix(kind)}weight", np.eye(1)).ndim == 1:
            layer = "norm_before"  # which is also the first step of adapter_down
        part = ATTENTION if where.startswith(("attention", "layer.n0")) else FEED_FORWARD
        site = site_name(int(place[1]) + before_decoder * ("decoder" in key.split(".")[:2]), part)
        yield f"{site}.{layer}{kind and '_'}{kind}", array.T


def _lora_arrays(path: Path, model_type: str) -> Iterator[tuple[str, np.ndarray]]:
    for key, array in _arrays(path).items():
        layer = re.sub(r"^(bert|roberta|model|transformer)\.", "", key.partition(".loras.")[0])
        if model_type == "bart":
            layer = re.sub(r"^(\w+)", r"\1.\1", layer.replace("encoder_attn", "cross_attn").replace(".fc", ".linear"))
        layer = paddle_name(layer) if model_type in ENCODERS else layer
        yield f"{layer.replace('.', '/')}/{key.rpartition('.')[2]}", array.T


def _head_arrays(path: Path, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """Linear layers are numbered among dropouts and activations. The file also has heads whose names start alike."""
    arrays = {tuple(key.split(".")[-2:]): x for key, x in _arrays(path).items() if key.startswith(f"heads.{name}.")}
    numbers = sorted({number for number, *_ in arrays}, key=lambda number: (len(number), number))
    return ((f"layers.{numbers.index(key[0])}.{key[-1]}", array.T) for key, array in arrays.items())


def _require(path: Path, given: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    for key, value in fixed.items():
        if given.get(key, value) != value:
            raise UserError(f"{path} sets {key}={given[key]!r}, which is not offered. Use the adapters library for it.")


def _options(path: Path, given: Mapping[str, Any], cls: type) -> Any:
    _require(path, given, _FIXED[cls])
    return cls(**{f.name: given[f.name] for f in fields(cls) if f.name in given})


def _part(path: Path, record: Mapping[str, Any], model: Any) -> SavedPart:
    given, arrays = dict(record["config"]), partial(_site_arrays, path, model)
    if "fusion" in path.name:
        members = record.get("adapter_names") or record["name"].split(",")
        config = _options(path, {**given, "regularization": given["value"] and given["regularization"]}, FusionConfig)
        return SavedPart(config, arrays, Fuse(*members, name=record["name"]))
    if given.get("architecture") == "lora":
        arrays = partial(_lora_arrays, path, record["model_type"])
        targets = dict.fromkeys(key.rpartition("/")[0].replace("/", ".") for key, _ in arrays())
        return SavedPart(
            _options(path, {**given, "rank": given["r"], "target_modules": [*targets]}, LoraConfig), arrays
        )
    given["architecture"] = None if given.get("architecture") == "bottleneck" else given.get("architecture")
    given["original_ln_before"] = given.get("original_ln_before", False) and not given.get("is_parallel")
    return SavedPart(_options(path, given, BottleneckConfig), arrays)


def _head(path: Path, record: Mapping[str, Any]) -> HeadSpec | None:
    given = record["config"] or {}
    if (kind := _HEAD_KINDS.get(given.get("head_type", ""))) is None:
        notice(f"The head in {path.parent} is of a type that is not read. The model keeps its own.")
        return None
    _require(path, given, {"use_pooler": False, **({"activation_function": "tanh"} if given["layers"] > 1 else {})})
    numbers = given.get("label2id") or {str(number): number for number in range(given.get("num_labels") or 0)}
    labels = [re.sub(r"^LABEL_(?=\d+$)", "", name) for name in sorted(numbers, key=numbers.__getitem__)]
    kind = "regression" if kind == "single_label" and len(labels) == 1 else kind
    options = {"depth": given["layers"], "bias": given.get("bias", True)}
    return HeadSpec.usual(record, kind, labels=labels if kind.endswith(("label", "tagging")) else (), **options)


def read_library_folder(folder: Path, model: Any) -> Saved:
    """`model` is needed only once the weights are read."""
    saved = Saved(folder, None, {}, foreign=True)
    for path in config_files(folder):
        record = read_json_object(path)
        try:
            saved.base_name = record.get("model_name") or saved.base_name
            saved.backbone |= {key: record[key] for key in ("model_type", "hidden_size") if record.get(key)}
            if not path.name.startswith("head"):
                saved.active = check_name(record["name"], f"an adapter or a fusion in {path}")
                saved.parts[record["name"]] = _part(path, record, model)
            elif spec := _head(path, record):
                saved.active_head = name = check_name(record["name"], f"the head in {path}")
                saved.heads[name] = spec, partial(_head_arrays, path, name)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore it from its source.") from error
        if not (version := str(record.get("version")).removeprefix("adapters.")).startswith(f"{_CHECKED_RELEASE}."):
            notice(f"{folder} is from release {version} of the adapters library. {_CHECKED_RELEASE} is the tested one.")
    return saved
