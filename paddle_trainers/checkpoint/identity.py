"""What a checkpoint records of its run: the settings, and the identity that a resumed run must share."""

import hashlib
import json
import math
from collections.abc import Sized
from dataclasses import fields
from enum import Enum

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.checkpoint.adapters.identity import lora_identity, wrapper_identity
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.inherited import SECRET_KEYS
from paddle_trainers.config.keys import Effect, keys_of, keys_with
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.data.batching.loaders import Dataset, is_stream
from paddle_trainers.models.frozen.layers import quantization_of

# What a model computes depends on these keys of its config, beyond its weights.
_MODEL_CONFIG_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
    "rms_norm_eps",
    "rope_theta",
    "rope_scaling",
    "rope_scaling_type",
    "rope_scaling_factor",
)


def _plain(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.ndarray | np.generic | paddle.Tensor):
        return np.asarray(value).tolist()
    return str(value)


def as_json(values: dict[str, object]) -> dict[str, object]:
    """The values as they are when read back from a JSON file."""
    return json.loads(json.dumps(values, default=_plain, skipkeys=True), parse_constant=str)


def stored_settings(args: TrainingArguments, settings: TrainerSettings) -> dict[str, object]:
    """The content of training_args.json. Stock arguments lack our keys, which `settings` then supplies."""
    ours = {name: getattr(settings, name) for name in keys_of(TrainerSettings)}
    names = [field.name for field in fields(args) if field.name not in SECRET_KEYS and hasattr(args, field.name)]
    return as_json(ours | {name: getattr(args, name) for name in names})


def model_identity(model: paddle.nn.Layer) -> dict[str, object]:
    config = getattr(model, "config", None)
    shapes = [(name, list(parameter.shape), parameter.stop_gradient) for name, parameter in model.named_parameters()]
    return {
        **as_json({f"model_{key}": getattr(config, key, None) or "unset" for key in _MODEL_CONFIG_KEYS}),
        "lora": lora_identity(model),
        **wrapper_identity(model),
        "quantization": str(quantization_of(model) or "off"),
        "trained_parameters": sum(math.prod(shape) for _, shape, frozen in shapes if not frozen),
        "model_shape": hashlib.sha256(repr(shapes).encode()).hexdigest()[:16],
        "model_starting_weights": getattr(model, "base_digest", None),
        "model_starting_adapters": getattr(model, "adapters_digest", None),
    }


def training_identity(dataset: Dataset, args: TrainingArguments, settings: TrainerSettings) -> dict[str, object]:
    """What decides each step's rows, and the form of the optimizer's state."""
    rows_per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size
    return {
        "train_rows": len(dataset) if isinstance(dataset, Sized) and not is_stream(dataset) else None,
        "train_data": getattr(dataset, "fingerprint", None),
        "global_batch_size": rows_per_step,
        **_fixed_settings(args, settings),
        "optimizer": "adafactor" if settings.adafactor else _plain(args.optim),
    }


def _fixed_settings(args: TrainingArguments, settings: TrainerSettings) -> dict[str, object]:
    """The values of the keys that a resumed run may not change. Stock arguments lack most of ours."""
    task = getattr(args, "task", FinetuneSettings.task)
    keys = [key for key in keys_with(FinetuneSettings, Effect.REFUSES_RESUME).values() if key.serves_task(task)]
    return as_json({key.name: getattr(settings, key.name, getattr(args, key.name, None)) for key in keys})
