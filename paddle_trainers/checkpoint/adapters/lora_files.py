"""LoRA folders. We write PaddleNLP's format, and read that and peft's."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.adapters.lora import LoraSpec, attach, lora_layers
from paddle_trainers.checkpoint.adapters.saved import Saved, SavedPart
from paddle_trainers.config.adapter_types import LoraConfig
from paddle_trainers.errors import UserError
from paddle_trainers.models import layout
from paddle_trainers.models.head_spec import heads_in
from paddle_trainers.models.tensors import fill
from paddle_trainers.models.weights import read_weights, weight_files
from paddle_trainers.storage import read_json_object

CONFIG_FILE, WEIGHTS_FILE = "lora_config.json", "peft_model.safetensors"
PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
# Variants of LoRA, in either library, that compute something else.
_VARIANTS = (
    *("pissa", "use_mora", "lora_use_mixer", "do_qat", "loraga", "trainable_modules", "trainable_bias", "use_dora"),
    *("rank_pattern", "alpha_pattern", "modules_to_save", "layer_replication", "lora_bias", "alora_invocation_tokens"),
    *("use_qalora", "target_parameters", "trainable_token_indices"),
)


def _config_path(folder: Path) -> Path:
    return folder / (CONFIG_FILE if (folder / CONFIG_FILE).exists() else PEFT_CONFIG_FILE)


def is_lora_folder(folder: Path) -> bool:
    return _config_path(folder).exists()


def base_of(folder: Path) -> str:
    """The model that the adapter was trained on."""
    base = read_json_object(_config_path(folder)).get("base_model_name_or_path")
    if not isinstance(base, str) or not base or (Path(base).is_dir() and is_lora_folder(Path(base))):
        raise UserError(f"{_config_path(folder)} names no base model. Set base_model_name_or_path in it.")
    return base


def lora_config(model: Any) -> dict[str, Any]:
    """The content of lora_config.json."""
    layers = lora_layers(model)
    spec = next(iter(layers.values())).spec
    return {
        "base_model_name_or_path": getattr(model, "base_name", None),
        "base_digest": getattr(model, "base_digest", None),
        **({"task_head": head} if (head := getattr(getattr(model, "config", None), "task_head", None)) else {}),
        "r": spec.rank,
        "lora_alpha": spec.alpha,
        "lora_dropout": spec.dropout,
        "rslora": spec.rslora,
        "lora_plus_scale": spec.plus_scale,
        "target_modules": [re.escape(path) for path in layers],
    }


def _read_spec(path: Path, config: dict[str, Any]) -> LoraSpec:
    changed = [key for key in _VARIANTS if config.get(key)]
    changed += [key for key, plain in [("peft_type", "LORA"), ("bias", "none")] if config.get(key, plain) != plain]
    # These ways to initialise also change the base weights, which the folder does not hold.
    changed += ["init_lora_weights"] * bool(re.match("pissa|olora|corda|loftq", str(config.get("init_lora_weights"))))
    if changed:
        raise UserError(
            f"{path} sets {changed[0]}, and only plain LoRA is supported. Merge it with the tool that made it."
        )
    try:
        rslora = bool(config.get("rslora") or config.get("use_rslora"))
        dropout, plus_scale = float(config.get("lora_dropout", 0)), float(config.get("lora_plus_scale", 1))
        return LoraSpec(int(config["r"]), float(config["lora_alpha"]), dropout, rslora, plus_scale)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} needs numbers for r and lora_alpha ({error}). Restore it from its source.") from error


def _read_arrays(folder: Path, model: Any) -> dict[str, np.ndarray]:
    if (folder / CONFIG_FILE).exists():
        return dict(read_weights(weight_files(folder, (WEIGHTS_FILE, "lora_model_state.pdparams"))))
    arrays = {}
    for name, array in read_weights(weight_files(folder, (PEFT_WEIGHTS_FILE,))):
        name = name.removeprefix(PEFT_PREFIX).removesuffix(".weight")
        arrays[layout.from_torch(name, array, model.base_model_prefix, tied=False)[0]] = array.T
    return arrays


def saved_lora(folder: Path, model: Any) -> Saved:
    """The folder as one named adapter, `lora`, with the head that was trained beside it."""
    config = read_json_object(_config_path(folder))
    spec, arrays, prefix = (
        _read_spec(_config_path(folder), config),
        _read_arrays(folder, model),
        model.base_model_prefix,
    )
    own = {name.removeprefix(f"{prefix}."): x for name, x in arrays.items() if not name.startswith("heads.")}
    targets = tuple(name.removesuffix(".lora_A") for name in own if name.endswith(".lora_A"))
    part = SavedPart(
        LoraConfig(**vars(spec), target_modules=targets), {k.replace(".", "/"): x for k, x in own.items()}.items
    )
    known = {"digest": config.get("base_digest")}
    saved = Saved(folder, config.get("base_model_name_or_path"), known, {"lora": part}, active="lora")
    if config.get("task_head"):
        specs, active = heads_in({**model.config.to_dict(), "task_head": config["task_head"]}, folder)
        weights = {k.split(".", 2)[2]: x for k, x in arrays.items() if k.startswith(f"heads.{active}.")}
        saved.heads["lora"] = specs[active], weights.items
    return saved


def load_lora(model: Any, folder: Path) -> Any:
    """Puts the folder's adapter on the model, ready to be trained further; returns the model."""
    if not is_lora_folder(folder):
        raise UserError(f"{folder} is not a LoRA folder: it has neither {CONFIG_FILE} nor {PEFT_CONFIG_FILE}.")
    config = read_json_object(_config_path(folder))
    spec, digest = _read_spec(_config_path(folder), config), getattr(model, "base_digest", None)
    if digest and config.get("base_digest") not in (None, digest):
        raise UserError(
            f"The adapter in {folder} was trained on other weights than {model.base_name} holds now. "
            f"Use the model that it was trained on: {config.get('base_model_name_or_path')}, as it was then."
        )
    arrays = _read_arrays(folder, model)
    paths = [name.removesuffix(".lora_A") for name in arrays if name.endswith(".lora_A")]
    if not paths:
        raise UserError(f"{folder} holds no LoRA weights. Name the folder of a LoRA run.")
    attach(model, spec, paths)
    trained = {name: parameter for name, parameter in model.named_parameters() if not parameter.stop_gradient}
    if unused := fill(trained, arrays.items(), folder):
        raise UserError(f"{folder} holds {unused[0]}, which is no LoRA weight. Merge it with the tool that made it.")
    return model
