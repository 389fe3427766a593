"""How transformers names a task model's class, and the weights of its head."""

from collections.abc import Iterable, Iterator

from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.weights import NamedArray
from paddle_trainers.runners.task_model import TaskModel

HEAD_FILE = "head.safetensors"  # a head for which transformers has no class
_CLASS_SUFFIXES = {
    "span": "ForQuestionAnswering",
    "tagging": "ForTokenClassification",
    "multiple_choice": "ForMultipleChoice",
}


def torch_head_layers(model: TaskModel) -> list[str] | None:
    """What transformers calls each layer of the active head; None if none of its classes computes this head."""
    if not model.heads or not model.head.spec.depth:
        return []
    spec = model.head.spec
    usual = HeadSpec.usual(model.config.to_dict(), spec.kind, labels=spec.labels)
    same_bias = spec.has_bias(model.causal) == usual.has_bias(model.causal)
    if spec.depth != usual.depth or spec.pooling != usual.pooling or not same_bias:
        return None
    return family_of_model(model).torch_head_layers(spec.kind)


def torch_head_names(model: TaskModel) -> dict[str, str]:
    """From the name of each weight of the active head to its name in transformers, if it has one there."""
    names = {}
    for number, layer_name in enumerate(torch_head_layers(model) or []):
        for part in model.head.layers[number].state_dict():
            names[f"heads.{model.active_head}.layers.{number}.{part}"] = f"{layer_name}.{part}"
    return names


def torch_class_name(model: TaskModel) -> str:
    prefix = family_of_model(model).class_prefix
    if model.heads and model.head.spec.kind == "yes_no":
        return family_of_model(model).architecture
    if not torch_head_layers(model):
        return f"{prefix}Model"
    return prefix + _CLASS_SUFFIXES.get(model.head.spec.kind, "ForSequenceClassification")


def with_own_head_names(model: TaskModel, arrays: Iterable[NamedArray], from_torch: bool) -> Iterator[NamedArray]:
    """Gives the head of one of transformers' or PaddleNLP's classes the names of the model's active head."""
    own_names = {theirs: ours for ours, theirs in torch_head_names(model).items()}
    if "qa_outputs.weight" in own_names and not from_torch:  # PaddleNLP calls a span head its classifier
        own_names = {theirs.replace("qa_outputs", "classifier"): ours for theirs, ours in own_names.items()} | own_names
    for name, array in arrays:
        if name in own_names:
            yield own_names[name], array
        yield name, array  # BERT's pooler is the head's first layer, and stays in the backbone too
