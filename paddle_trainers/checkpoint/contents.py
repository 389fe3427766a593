"""The weights and the optimizer's state as safetensors files, keyed by each parameter's path in the model."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_trainers.adapters.lora import adapter_weights, lora_layers
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.adapters.wrappers import has_prefix, is_wrapper
from paddle_trainers.checkpoint.adapters import files, lora_files, lora_folder, wrapper_files
from paddle_trainers.checkpoint.manifest import OPTIMIZER_PREFIX, FileEntries
from paddle_trainers.checkpoint.tensor_file import whole_bytes, write_tensors
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.tensors import fill, peek, unique_weights
from paddle_trainers.models.weights import MODEL_FILES, read_weights
from paddle_trainers.parallel.parts import STAGE3_PREFIX
from paddle_trainers.storage import write_json


def needs_base(model: paddle.nn.Layer) -> bool:
    """Whether what is saved of the model is an addition to the one that was loaded."""
    return bool(lora_layers(model)) or is_wrapper(model) or adapters_of(model) is not None


def stored_weights(model: paddle.nn.Layer) -> tuple[str, dict[str, paddle.Tensor]]:
    """A file name and its tensors: all of a model's, or the trained ones alone if it has LoRA or a prefix."""
    if is_wrapper(model):
        return lora_folder.WEIGHTS_FILE, wrapper_files.trained_weights(model)
    if lora_layers(model):
        return lora_folder.WEIGHTS_FILE, adapter_weights(model)
    return MODEL_FILES[0], unique_weights(model)


def require_finite(tensors: Mapping[str, paddle.Tensor], step: int) -> None:
    for name, tensor in tensors.items():
        if not _is_finite(tensor):
            raise UserError(f"After step {step}, {name} is not finite, so nothing is saved. Lower learning_rate.")


def _is_finite(tensor: paddle.Tensor) -> bool:
    if not tensor.is_floating_point():
        return True
    if tensor.place.is_cpu_place() and tensor.dtype == paddle.float32:  # this makes no copy
        array = peek(tensor)
        return bool(np.isfinite(array.min()) and np.isfinite(array.max()))
    return bool(paddle.isfinite(tensor).all())


def save_weights(model: paddle.nn.Layer, folder: Path, step: int) -> FileEntries:
    """Returns the manifest's entries for those files whose checksum it took as it wrote them."""
    if adapters_of(model) is not None:
        files.write_all(model, folder)
        return {}
    file, tensors = stored_weights(model)
    require_finite(tensors, step)
    entry = write_tensors(folder / file, tensors)
    if file == lora_folder.WEIGHTS_FILE:  # without an index, PaddleNLP's wrappers would start from scratch
        size = {"total_size": sum(map(whole_bytes, tensors.values()))}
        kind = "ptuning" if has_prefix(model) else "lora"
        index = {"metadata": size, "weight_map": dict.fromkeys(tensors, file), "type": kind}
        write_json(folder / f"{file}.index.json", index)
    if is_wrapper(model):
        wrapper_files.write_config(model, folder)
    elif lora_layers(model):
        write_json(folder / lora_folder.CONFIG_FILE, lora_files.lora_config(model))
    elif hasattr(model, "config"):
        write_config(model, folder, next(iter(tensors.values())).dtype)
    return {file: entry}


def write_config(model: paddle.nn.Layer, folder: Path, dtype: paddle.dtype) -> None:
    """As that of the whole model, also if this rank has a part."""
    config = json.loads(model.config.to_json_string(use_diff=False, saving_file=True))
    if config.get("tensor_parallel_degree", 1) > 1:
        config["tensor_parallel_degree"] = 1
    architecture = type(model).__name__.removesuffix("Pipe")
    dtype_name = str(dtype).rpartition(".")[2].lower()
    write_json(folder / "config.json", {**config, "architectures": [architecture], "dtype": dtype_name})


def load_weights(model: paddle.nn.Layer, folder: Path) -> None:
    if adapters_of(model) is not None:
        files.refill(model, folder)
        return
    file, tensors = stored_weights(model)
    if has_prefix(model) and not (folder / file).exists():  # release 0.1.0 saved the prefix with its whole model
        file = MODEL_FILES[0]
        tensors = unique_weights(model)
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


class OptimizerShare(NamedTuple):
    """The state that one rank's optimizer keeps."""

    parameters: Sequence[paddle.Tensor]
    part: str = ""  # names the rank's part of the model, if that is split


def _optimizer_state(
    model: paddle.nn.Layer, optimizer: paddle.optimizer.Optimizer, parameters: Sequence[paddle.Tensor]
) -> dict[str, paddle.Tensor]:
    """Paddle names this state after a global counter, which differs from process to process; paths do not."""
    inner = _innermost(optimizer)
    inner._create_accumulators(paddle.base.framework.default_main_program().global_block(), list(parameters))
    paths = {parameter.name: path for path, parameter in model.named_parameters()}
    outside = (parameter.name for parameter in own_parameters(optimizer))
    paths = {name: f"outside_model.{index}" for index, name in enumerate(outside)} | paths
    state = {}
    for parameter in parameters:
        path = paths[parameter.name.removeprefix(STAGE3_PREFIX)]
        master = inner._master_weights.get(parameter.name)
        if master is not None:
            state[f"{path}/master_weight"] = master
        key = parameter.name if master is None else master.name
        for kind, accumulators in inner._accumulators.items():
            if key in accumulators:
                state[f"{path}/{kind}"] = accumulators[key]
    return state


def save_optimizer(
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer,
    folder: Path,
    shard: int,
    share: OptimizerShare | None = None,
) -> FileEntries:
    parameters, part = share or OptimizerShare(own_parameters(optimizer))
    file = f"{OPTIMIZER_PREFIX}{part}{shard}.safetensors"
    return {file: write_tensors(folder / file, _optimizer_state(model, optimizer, parameters))}


def load_optimizer(
    model: paddle.nn.Layer, optimizer: paddle.optimizer.Optimizer, folder: Path, share: OptimizerShare | None = None
) -> None:
    """Reads this rank's share alone, from whichever shards hold it, so the number of ranks may have changed."""
    parameters, part = share or OptimizerShare(own_parameters(optimizer))
    state = _optimizer_state(model, optimizer, parameters)
    fill(state, read_weights(sorted(folder.glob(f"{OPTIMIZER_PREFIX}{part}*.safetensors")), only=state), folder)
