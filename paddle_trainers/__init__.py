"""Fine-tuning for PaddlePaddle. Names load on first use, so that importing the package does not import Paddle."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_MANAGING = ("add_adapter", "add_fusion", "set_active_adapters", "train_adapter", "freeze_adapter", "delete_adapter")
_HOMES = {
    **dict.fromkeys(("AdapterTrainer", "Seq2SeqAdapterTrainer"), "paddle_trainers.trainers.adapter"),
    **dict.fromkeys(("Average", "Fuse", "Parallel", "Stack"), "paddle_trainers.adapters.composition"),
    **dict.fromkeys((*_MANAGING, "watch_fusion"), "paddle_trainers.adapters.manage"),
    **dict.fromkeys(("load_adapter", "save_adapter"), "paddle_trainers.adapters.files"),
    "ATCTrainer": "paddle_trainers.federated.trainer",
    "FinetuneArguments": "paddle_trainers.trainers.arguments",
    "LlamaTrainer": "paddle_trainers.trainers.llama",
    "Seq2SeqTrainer": "paddle_trainers.trainers.seq2seq",
    "TaskTrainer": "paddle_trainers.trainers.task",
    "UserError": "paddle_trainers.errors",
    "add_head": "paddle_trainers.models.task_models",
    "add_lora": "paddle_trainers.adapters.lora",
    "load_model": "paddle_trainers.models.loading",
    "load_tokenizer": "paddle_trainers.models.tokenizer",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
