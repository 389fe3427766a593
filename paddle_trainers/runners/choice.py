"""The choice between the fast path and the model's own `forward`, for trainers, generation and `doctor`."""

from dataclasses import dataclass

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.peft.lora import LoRALinear

from paddle_trainers.adapters.sites import has_foreign_hook, own_layers
from paddle_trainers.adapters.wrappers import has_prefix, lora_layer_reason, only_passes_on
from paddle_trainers.kernels.projection import ProjectionLayer
from paddle_trainers.models.block import FastPathSpec
from paddle_trainers.models.families import family_of_model
from paddle_trainers.runners.task_model import TaskModel

_PLAIN_LAYERS = (paddle.nn.Linear, paddle.nn.Embedding, paddle.nn.LayerList)


@dataclass(frozen=True)
class ExecutionPath:
    stock_reason: str | None = None  # why the model's own `forward` runs; None on the fast path

    @property
    def fast(self) -> bool:
        return self.stock_reason is None


def choose_path(model: paddle.nn.Layer, *, fast_path: bool = True, stock_reason: str | None = None) -> ExecutionPath:
    """The fast path, if it computes what the `forward` of the model, as it is now, does.

    `stock_reason` is the caller's own reason against the fast path, if any.
    """
    if not fast_path:
        return ExecutionPath("fast_path is false")
    if stock_reason:
        return ExecutionPath(stock_reason)
    if isinstance(model, TaskModel):
        return ExecutionPath(_task_model_reason(model))
    if has_prefix(model):
        return ExecutionPath("the model has a tuned prefix")
    return ExecutionPath(_language_model_reason(model.model if only_passes_on(model) else model))


def _language_model_reason(model: paddle.nn.Layer) -> str | None:
    spec = family_of_model(model).fast_path(getattr(model, "config", None))
    if spec is None or spec.lm_class is None or not isinstance(model, spec.lm_class):
        return f"the model is a {type(model).__name__}, which no family describes"
    if type(model).forward is not spec.lm_class.forward:
        return f"{type(model).__name__} has its own forward"
    return _layers_reason(model, spec)


def _task_model_reason(model: TaskModel) -> str | None:
    if type(model).forward is not TaskModel.forward:
        return f"{type(model).__name__} has its own forward"
    backbone = model.backbone
    spec = family_of_model(backbone).fast_path(backbone.config)
    if spec is None or not isinstance(backbone, spec.backbone_class):
        return f"the backbone is a {type(backbone).__name__}, which no family describes"
    return _layers_reason(backbone, spec)


def _layers_reason(model: paddle.nn.Layer, spec: FastPathSpec) -> str | None:
    """The first thing in the model that its family's description does not account for."""
    family_reason = spec.unsupported_reason(model) if spec.unsupported_reason else None
    if family_reason:
        return family_reason
    # Only the direct subclasses: a user's own subclass of the LoRA layer may compute more than its projection says.
    classes = {*_PLAIN_LAYERS, LoRALinear, *ProjectionLayer.__subclasses__(), *spec.layer_classes}
    modules = {module.__name__ for module in spec.layer_modules}
    for path, layer in own_layers(model):
        is_lora_dropout = path.endswith(".lora_dropout") and type(layer) is paddle.nn.Dropout
        known = type(layer) in classes or type(layer).__module__ in modules or is_lora_dropout
        if not known and not path.startswith("criterion"):  # neither path runs the model's own loss
            return f"its layer {path} is a {type(layer).__name__}"
        if has_foreign_hook(layer):
            return f"its layer {path} has a hook"
        lora_reason = lora_layer_reason(path, layer) if type(layer) is LoRALinear else None
        if lora_reason:
            return lora_reason
    return None
