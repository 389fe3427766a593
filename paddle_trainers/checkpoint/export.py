"""Writes a model as transformers reads it, and its LoRA weights as peft reads them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.checkpoint.adapters.lora_files import PEFT_CONFIG_FILE, PEFT_PREFIX, PEFT_WEIGHTS_FILE
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models import layout
from paddle_trainers.models.config import CONVERTIBLE
from paddle_trainers.models.tensors import assign, to_array, unique_weights
from paddle_trainers.models.weights import MODEL_FILES, write_weights
from paddle_trainers.storage import write_json

SHARD_BYTES = 4 * 2**30
_SAME_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "initializer_range"),
)
# Left out, these would take the defaults of transformers.
_OWN_KEYS: dict[str, dict[str, Any]] = {"mistral": {"sliding_window": None}, "qwen2": {"use_sliding_window": False}}


def check_expressible(config: Mapping[str, Any]) -> None:
    """Refuses a causal language model that transformers would compute differently."""
    if config["model_type"] not in CONVERTIBLE:
        raise UserError(
            f"A {config['model_type']!r} model cannot be exported; those of type {', '.join(CONVERTIBLE)} can. "
            "Load the run with PaddleNLP instead."
        )
    features = [key for key in ("alibi", "use_long_sequence_strategies") if config.get(key)]
    features += ["rope_scaling_type"] * (config.get("rope_scaling_type") not in (None, "linear"))
    if features:
        raise UserError(
            f"The model has {features[0]}={config[features[0]]!r}, which transformers cannot express. "
            "Load the run with PaddleNLP instead."
        )


def _rope_scaling(config: Any) -> dict[str, Any] | None:
    if config.model_type != "llama":  # PaddleNLP's other models never scale
        return None
    linear = {"rope_type": "linear", "factor": float(config.rope_scaling_factor)} if config.rope_scaling_type else None
    return getattr(config, "rope_scaling", None) or linear


def merge_lora(model: Any) -> None:
    """Puts a plain linear layer with the weight W + scale A B in the place of each LoRA layer."""
    layers = dict(model.named_sublayers(include_self=True))
    for path, layer in lora_layers(model).items():
        assign(layer.weight, layer.merged_weight())
        parent, _, name = path.rpartition(".")
        setattr(layers[parent], name, layer.plain())


def _shards(tensors: Mapping[str, paddle.Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    used = 0
    for name, tensor in tensors.items():
        size = int(tensor.size) * tensor.element_size()
        if names and used + size > SHARD_BYTES:
            yield names
            names, used = [], 0
        names.append(name)
        used += size
    yield names


def _write_shards(model: Any, tensors: Mapping[str, paddle.Tensor], tied: bool, folder: Path) -> None:
    """A file at a time, since transposing and writing each make a copy."""
    shards, total = list(_shards(tensors)), 0
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = MODEL_FILES[0] if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        arrays = dict(layout.to_torch(name, to_array(tensors[name]), model.base_model_prefix, tied) for name in names)
        write_weights(folder / file, arrays, "pt")
        places |= dict.fromkeys(arrays, file)
        total += sum(array.nbytes for array in arrays.values())
    if len(shards) > 1:
        write_json(folder / f"{MODEL_FILES[0]}.index.json", {"metadata": {"total_size": total}, "weight_map": places})


def causal_config(config: Any, tied: bool) -> dict[str, Any]:
    """In the keys of transformers 4, which 5 reads too."""
    settings = {key: getattr(config, key) for key in _SAME_KEYS} | _OWN_KEYS.get(config.model_type, {})
    settings |= {"rope_theta": float(config.rope_theta), "rope_scaling": _rope_scaling(config), "hidden_act": "silu"}
    return settings | {"tie_word_embeddings": tied, "torch_dtype": config.dtype}


def write_transformers(model: Any, folder: Path, token_ids: Mapping[str, Any]) -> None:
    """The weights and config.json of a causal language model."""
    tensors = unique_weights(model)
    tied = "lm_head.weight" not in tensors
    _write_shards(model, tensors, tied, folder)
    settings = {**causal_config(model.config, tied), **token_ids}
    write_json(folder / "config.json", {"architectures": [type(model).__name__], **settings})


def write_peft(model: Any, folder: Path) -> None:
    """The adapter of a causal language model. peft stores A as [rank, in] and B as [out, rank]."""
    layers, arrays = lora_layers(model), dict[str, np.ndarray]()
    paths = {path: layout.torch_name(path, model.base_model_prefix) for path in layers}
    for path, layer in layers.items():
        for part in ("lora_A", "lora_B"):
            arrays[f"{PEFT_PREFIX}{paths[path]}.{part}.weight"] = to_array(getattr(layer, part)).T
    write_weights(folder / PEFT_WEIGHTS_FILE, arrays, "pt")
    names = {path.rpartition(".")[2] for path in layers}
    in_every_block = all(path in layers for path, _ in model.named_sublayers() if path.rpartition(".")[2] in names)
    spec = next(iter(layers.values())).spec
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.base_name,
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        "lora_dropout": spec.dropout,
        "use_rslora": spec.rslora,
        "target_modules": sorted(names if in_every_block else paths.values()),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / PEFT_CONFIG_FILE, config)
