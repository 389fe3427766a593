"""The folder of a model in one of PaddleNLP's wrappers. Both its `from_pretrained` and `load_model` read it."""

from dataclasses import fields
from pathlib import Path

from paddle_trainers.framework import nn, paddle

# isort: split
from paddlenlp.peft import PrefixConfig, PrefixModelForCausalLM, prefix

from paddle_trainers.adapters.lora import adapter_weights
from paddle_trainers.adapters.wrappers import has_prefix, let_prefix_take_a_cache
from paddle_trainers.checkpoint.adapters import lora_files, lora_folder, prefix_folder
from paddle_trainers.checkpoint.manifest import check_weights
from paddle_trainers.errors import UserError
from paddle_trainers.models.tensors import all_weights, fill
from paddle_trainers.models.weights import read_weights, weight_files
from paddle_trainers.storage import write_json

_LAYOUT_KEY = "postprocess_past_key_value"
# PaddleNLP's functions that lay a prefix out as a model's cache, by name.
_LAYOUTS = {name: function for name, function in vars(prefix).items() if name.endswith(f"_{_LAYOUT_KEY}")}


def trained_weights(model: nn.Layer) -> dict[str, paddle.Tensor]:
    """By the names that the wrapper's `from_pretrained` expects."""
    inner = adapter_weights(model.model)
    if not has_prefix(model):
        return inner
    return all_weights(model.prefix_encoder) | {f"model.{name}": weight for name, weight in inner.items()}


def write_config(model: nn.Layer, folder: Path) -> None:
    """PaddleNLP's own keys, and those that say which model the weights belong on."""
    if has_prefix(model):
        layout = next((name for name, known in _LAYOUTS.items() if known is model.postprocess_past_key_value), None)
        own = {_LAYOUT_KEY: None if model.pad_attention_mask else layout, **model.prefix_config.to_dict()}
        settings = {"format_version": prefix_folder.FORMAT_VERSION, **lora_files.base_record(model), **own}
        write_json(folder / prefix_folder.CONFIG_FILE, settings)
        return
    config = model.lora_config
    settings = {"format_version": lora_folder.FORMAT_VERSION, **config.to_dict(), **lora_files.base_record(model)}
    if config.base_model_name_or_path not in (None, settings["base_model_name_or_path"]):
        settings |= {"base_model_name_or_path": config.base_model_name_or_path, "revision": None}
    write_json(folder / lora_folder.CONFIG_FILE, {**settings, "scaling": config.scaling})


def load_prefix(base: nn.Layer, folder: Path) -> PrefixModelForCausalLM:
    """The model with the folder's prefix around it, in evaluation mode."""
    check_weights(folder)
    settings = prefix_folder.read_settings(folder)
    lora_files.check_base(base, settings, folder)
    path = folder / prefix_folder.CONFIG_FILE
    layout = _LAYOUTS.get(str(settings.get(_LAYOUT_KEY)))
    if layout is None:
        raise UserError(
            f"{path} does not say how the prefix is laid out. Set {_LAYOUT_KEY} in it to the one that the run used, of "
            f"{', '.join(_LAYOUTS)}. If that was your own function, load it with PaddleNLP's from_pretrained."
        )
    given = {field.name: settings[field.name] for field in fields(PrefixConfig) if field.name in settings}
    as_base = {"dtype": base.config.dtype, "tensor_parallel_degree": base.config.tensor_parallel_degree}
    try:
        model = PrefixModelForCausalLM(base, PrefixConfig(**given | as_base), layout)
    except (TypeError, ValueError, AssertionError, ZeroDivisionError) as error:
        raise UserError(
            f"{path} needs numbers for the prefix's sizes ({error}). Restore it from its source."
        ) from error

    arrays = read_weights(weight_files(folder, (lora_folder.WEIGHTS_FILE, "prefix_model_state.pdparams")))
    unused = fill(all_weights(model.prefix_encoder), arrays, folder)
    if unused:
        raise UserError(f"{folder} holds {unused[0]}, which is no part of a prefix. Resume it in its own script.")
    for name in lora_files.BASE_ATTRIBUTES:
        setattr(model, name, getattr(base, name))
    let_prefix_take_a_cache(model)
    model.eval()
    return model
