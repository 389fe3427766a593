"""Models other than causal language models. Each family's module has two functions:

`load(folder, config, name, *, dtype, pretrained, **overrides)` returns the model, and
`write_transformers(model, folder)` writes its config and weights as transformers reads them.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from paddle_trainers.errors import UserError
from paddle_trainers.models.config import SEQ2SEQ

# Each encoder's model_type, and how the names of its classes in transformers begin.
ENCODERS = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_OTHER_ENCODERS = ("albert", "deberta", "deberta-v2", "distilbert", "electra", "ernie", "modernbert", "mpnet")
_WITHOUT_LM_HEAD = ("Classification", "ForQuestionAnswering", "LlamaModel", "MistralModel", "Qwen2Model")


def is_encoder(config: Mapping[str, Any]) -> bool:
    kind = config["model_type"]
    if kind in _OTHER_ENCODERS:
        raise UserError(f"Encoders of type {kind!r} are not read. Choose one of type {', '.join(ENCODERS)}.")
    return kind in ENCODERS


def family_of(config: Mapping[str, Any]) -> Any:
    """The module that serves a model with this config; None for a causal language model."""
    if config["model_type"] in SEQ2SEQ:
        return import_module("paddle_trainers.checkpoint.seq2seq_files")
    headed = any(str(name).endswith(_WITHOUT_LM_HEAD) for name in config.get("architectures") or ())
    if is_encoder(config) or headed or config.get("task_head"):
        return import_module("paddle_trainers.checkpoint.task_files")
    return None
