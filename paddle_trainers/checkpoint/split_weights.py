"""The weights of a model that is split over ranks. They are stored whole, as those of any other model."""

from pathlib import Path

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.checkpoint import contents
from paddle_trainers.checkpoint.manifest import FileEntries
from paddle_trainers.checkpoint.tensor_file import send_tensors, whole_bytes, write_tensors
from paddle_trainers.config.inherited import model_parallel_mode, sharding_options
from paddle_trainers.console import is_first_rank
from paddle_trainers.models.family import LM_HEAD_WEIGHT
from paddle_trainers.models.tensors import fill
from paddle_trainers.models.weights import MODEL_FILES, read_weights, weight_files
from paddle_trainers.parallel import parts, ranks
from paddle_trainers.storage import write_json


def split_layout(args: TrainingArguments) -> str | None:
    """The settings that decide which part of the optimizer's state each rank has."""
    if not model_parallel_mode(args):
        return None
    degrees = ["tensor_parallel_degree", "pipeline_parallel_degree"]
    settings = [f"{name}={getattr(args, name)}" for name in degrees if getattr(args, name) > 1]
    if "stage3" in sharding_options(args):
        settings.append(f"sharding=stage3 over {args.sharding_parallel_degree} ranks")
    return " and ".join(settings)


def part_name(args: TrainingArguments) -> str:
    """What tells this rank's part of the model from the others. Empty if it has all of it."""
    if not model_parallel_mode(args):
        return ""
    if "stage3" in sharding_options(args):
        return f"slice{args.sharding_parallel_rank}-"
    return f"stage{args.pipeline_parallel_rank}-slice{args.tensor_parallel_rank}-"


def _own_weights(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """A pipeline's `state_dict` gives them the names that they have in the whole model. A tied one has its first."""
    first_names: dict[int, tuple[str, paddle.Tensor]] = {}
    for name, tensor in model.state_dict().items():
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def _stored_weights(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    return {name: tensor for name, tensor in _own_weights(model).items() if not parts.is_second_copy(tensor)}


def save_weights(model: paddle.nn.Layer, args: TrainingArguments, folder: Path, step: int) -> FileEntries:
    """Every rank calls it. Each stage of a pipeline writes one file, and the host holds one weight at a time."""
    weights = _stored_weights(model)
    ranks.together(lambda: contents.require_finite({name: parts.own_part(weights[name]) for name in weights}, step))
    stages = args.pipeline_parallel_degree
    file = MODEL_FILES[0]
    if stages > 1:
        file = f"model-{args.pipeline_parallel_rank + 1:05}-of-{stages:05}.safetensors"
    writes = args.dataset_rank == 0 and args.tensor_parallel_rank == 0
    listed = ranks.gather({name: (file, whole_bytes(tensor)) for name, tensor in weights.items()} if writes else {})
    if not writes:
        send_tensors(weights)
        return {}

    written = {file: write_tensors(folder / file, weights)}
    if is_first_rank():
        contents.write_config(model, folder, parts.own_part(next(iter(weights.values()))).dtype)
    if is_first_rank() and stages > 1:
        places = {name: place for stage in listed for name, place in stage.items()}
        size = {"total_size": sum(size for _, size in places.values())}
        index = {"metadata": size, "weight_map": {name: file for name, (file, _) in places.items()}}
        write_json(folder / f"{MODEL_FILES[0]}.index.json", index)
    return written


def load_weights(model: paddle.nn.Layer, folder: Path) -> None:
    """Reads this rank's parts alone."""
    weights = _own_weights(model)
    if LM_HEAD_WEIGHT in weights and parts.is_second_copy(weights[LM_HEAD_WEIGHT]):
        weights[f"{model.config.model_type}.embed_tokens.weight"] = weights.pop(LM_HEAD_WEIGHT)
    stored = read_weights(weight_files(folder), weights, mapped=True)
    own = ((name, parts.cut_own_part(weights[name], array)) for name, array in stored)
    fill({name: parts.own_part(tensor) for name, tensor in weights.items()}, own, folder)
