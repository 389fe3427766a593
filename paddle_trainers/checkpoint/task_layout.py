"""How transformers names a task model's class and weights."""

from paddle_trainers.models.encoders import torch_name
from paddle_trainers.models.families import ENCODERS
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.tensors import unique_weights
from paddle_trainers.runners.task_model import TaskModel

POOLER = "bert.pooler."
_CLASSES = {"span": "QuestionAnswering", "tagging": "TokenClassification", "multiple_choice": "MultipleChoice"}


def native_layers(model: TaskModel) -> list[str] | None:
    """What transformers calls each layer of the active head; None if none of its classes computes this head."""
    if not model.heads:
        return []
    spec, config = model.head.spec, model.config.to_dict()
    if not spec.depth:
        return []
    usual = HeadSpec.usual(config, spec.kind, labels=spec.labels)
    if len({(x.depth, x.pooling, x.has_bias(model.causal)) for x in (spec, usual)}) > 1:
        return None
    if spec.kind == "multiple_choice" and config["model_type"] != "bert":
        return None
    if spec.kind == "tagging":
        return ["score" if model.causal else "classifier"]
    if spec.kind == "span" or model.causal:
        return ["qa_outputs" if spec.kind == "span" else "score"]
    return (
        ["pooler.dense", "classifier"]
        if config["model_type"] == "bert"
        else ["classifier.dense", "classifier.out_proj"]
    )


def torch_places(model: TaskModel) -> dict[str, tuple[str, bool]]:
    """Each weight's name in transformers, less the backbone's prefix, and whether it is stored transposed there."""
    prefix, places = f"{model.base_model_prefix}.", {}
    layers, weights = native_layers(model) or [], unique_weights(model)
    for name, tensor in weights.items():
        inner, is_matrix = name.removeprefix(prefix), tensor.ndim == 2
        if name.startswith(f"heads.{model.active_head}.") and layers:
            *_, number, part = name.split(".")
            places[name] = f"{layers[int(number)]}.{part}", is_matrix
        elif name == "lm_head.weight":
            places[name] = name, not model.lm_head.transpose_y
        elif name.startswith(prefix) and not (name.startswith(POOLER) and "pooler.dense" in layers):
            places[name] = inner if model.causal else torch_name(inner), is_matrix and "embed" not in name
    return places


def class_name(model: TaskModel) -> str:
    family = ENCODERS.get(model.config.model_type) or type(model.backbone).__name__.removesuffix("Model")
    kind = model.head.spec.kind if model.heads else None
    if kind == "yes_no":
        return f"{family}ForCausalLM"
    if not native_layers(model):
        return f"{family}Model"
    return f"{family}For{_CLASSES.get(str(kind), 'SequenceClassification')}"


def backbone_prefix(model: TaskModel) -> str:
    """What comes before the names of the backbone's weights, in the class that `class_name` gives."""
    architecture = class_name(model)
    if "For" not in architecture:
        return ""
    if architecture in ("LlamaForQuestionAnswering", "Qwen2ForQuestionAnswering"):
        return "transformer."
    return "model." if model.causal else f"{model.config.model_type.removeprefix('xlm-')}."
