"""Models other than causal language models. Each family's module has two functions:

`load(folder, config, name, *, dtype, pretrained, **overrides)` returns the model, and
`write_transformers(model, folder)` writes its config and weights as transformers reads them.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

_ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "ernie")


def family_of(config: Mapping[str, Any]) -> Any:
    """The module that serves a model with this config; None for a causal language model."""
    if config["model_type"] in ("t5", "bart"):
        return import_module("paddle_trainers.models.seq2seq")
    if config["model_type"] in _ENCODERS or config.get("task_head"):
        return import_module("paddle_trainers.models.task_models")
    return None
