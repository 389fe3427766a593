"""The weights and the optimizer's state as safetensors files, keyed by each parameter's path in the model."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from paddle_trainers.adapters.lora import adapter_weights, lora_layers
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.checkpoint.adapters import files, lora_files, lora_folder
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.tensors import fill, to_array, unique_weights
from paddle_trainers.models.weights import MODEL_FILES, read_weights, write_weights
from paddle_trainers.storage import write_json


def _is_paddlenlp_lora(model: paddle.nn.Layer) -> bool:
    return hasattr(model, "lora_config")


def stored_weights(model: paddle.nn.Layer) -> tuple[str, dict[str, paddle.Tensor]]:
    """A file name and its tensors: all of a model's, or the trained ones alone if it has LoRA."""
    if not (lora_layers(model) or _is_paddlenlp_lora(model)):
        return MODEL_FILES[0], unique_weights(model)
    return lora_folder.WEIGHTS_FILE, adapter_weights(model.model if _is_paddlenlp_lora(model) else model)


def save_weights(model: paddle.nn.Layer, folder: Path, step: int) -> None:
    if adapters_of(model) is not None:
        files.write_all(model, folder)
        return
    file, tensors = stored_weights(model)
    arrays = {name: to_array(tensor) for name, tensor in tensors.items()}
    for name, array in arrays.items():
        if not (np.isfinite(array.min()) and np.isfinite(array.max())):
            raise UserError(f"After step {step}, {name} is not finite, so nothing is saved. Lower learning_rate.")
    write_weights(folder / file, arrays)
    if file == lora_folder.WEIGHTS_FILE:  # without an index, PaddleNLP's LoRAModel would start from scratch
        size = {"total_size": sum(array.nbytes for array in arrays.values())}
        index = {"metadata": size, "weight_map": dict.fromkeys(arrays, file), "type": "lora"}
        write_json(folder / f"{file}.index.json", index)
    if lora_layers(model):
        write_json(folder / lora_folder.CONFIG_FILE, lora_files.lora_config(model))
    elif _is_paddlenlp_lora(model):
        model.lora_config.save_pretrained(str(folder))
    elif hasattr(model, "config"):
        config = json.loads(model.config.to_json_string(use_diff=False, saving_file=True))
        dtype = str(next(iter(arrays.values())).dtype)
        write_json(folder / "config.json", {**config, "architectures": [type(model).__name__], "dtype": dtype})


def load_weights(model: paddle.nn.Layer, folder: Path) -> None:
    if adapters_of(model) is not None:
        files.refill(model, folder)
        return
    file, tensors = stored_weights(model)
    fill(tensors, read_weights([folder / file]), folder)


def _innermost(optimizer: paddle.optimizer.Optimizer) -> paddle.optimizer.Optimizer:
    """Fleet wraps the optimizer. With sharding, the one inside has this rank's parameters only."""
    while "_inner_opt" in vars(optimizer):
        optimizer = optimizer._inner_opt
    return optimizer


def own_parameters(optimizer: paddle.optimizer.Optimizer) -> list[paddle.Tensor]:
    """The parameters that this rank updates."""
    listed = _innermost(optimizer)._parameter_list
    groups = (item["params"] if isinstance(item, Mapping) else [item] for item in listed)
    return [parameter for group in groups for parameter in group if not parameter.stop_gradient]


def _optimizer_state(model: paddle.nn.Layer, optimizer: paddle.optimizer.Optimizer) -> dict[str, paddle.Tensor]:
    """Paddle names this state after a global counter, which differs from process to process; paths do not."""
    inner = _innermost(optimizer)
    parameters = own_parameters(optimizer)
    inner._create_accumulators(paddle.base.framework.default_main_program().global_block(), parameters)
    paths = {parameter.name: path for path, parameter in model.named_parameters()}
    state = {}
    for index, parameter in enumerate(parameters):
        path = paths.get(parameter.name, f"outside_model.{index}")
        master = inner._master_weights.get(parameter.name)
        if master is not None:
            state[f"{path}/master_weight"] = master
        key = parameter.name if master is None else master.name
        for kind, accumulators in inner._accumulators.items():
            if key in accumulators:
                state[f"{path}/{kind}"] = accumulators[key]
    return state


def save_optimizer(model: paddle.nn.Layer, optimizer: paddle.optimizer.Optimizer, folder: Path, shard: int) -> None:
    arrays = {name: to_array(tensor) for name, tensor in _optimizer_state(model, optimizer).items()}
    write_weights(folder / f"optimizer-{shard}.safetensors", arrays)


def load_optimizer(model: paddle.nn.Layer, optimizer: paddle.optimizer.Optimizer, folder: Path) -> None:
    """Takes this rank's part from whichever shards hold it, so the rank count may differ from the saved run's."""
    state = _optimizer_state(model, optimizer)
    arrays = read_weights(sorted(folder.glob("optimizer-*.safetensors")))
    fill(state, ((name, array) for name, array in arrays if name in state), folder)
