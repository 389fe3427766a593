"""BERT and its relatives, on PaddleNLP's BertModel. RoBERTa differs from BERT only in where its positions start."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.transformers import BertConfig, BertModel

from paddle_trainers.errors import UserError
from paddle_trainers.models.config import context_length
from paddle_trainers.models.families import is_encoder

ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# What decides the function, with the defaults of transformers.
SHAPING: dict[str, Any] = {
    **dict.fromkeys(_SIZES),
    **{"max_position_embeddings": 512, "type_vocab_size": 2, "hidden_act": "gelu", "layer_norm_eps": 1e-12},
    **{"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1, "classifier_dropout": None},
    "pad_token_id": None,
}
_TORCH_PARTS = {
    r"encoder\.layers\.": "encoder.layer.",
    r"self_attn\.q_proj": "attention.self.query",
    r"self_attn\.k_proj": "attention.self.key",
    r"self_attn\.v_proj": "attention.self.value",
    r"self_attn\.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
    "layer_norm": "LayerNorm",
}


class RobertaConfig(BertConfig):
    model_type = "roberta"


class XlmRobertaConfig(BertConfig):
    model_type = "xlm-roberta"


class KeptPooler(paddle.nn.Layer):
    """BERT's pooler, which here is the first layer of a head. This copy is never run: new heads start from it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = paddle.nn.Layer()
        self.dense.register_buffer("weight", paddle.zeros([width, width]))
        self.dense.register_buffer("bias", paddle.zeros([width]))

    @property
    def is_trained(self) -> bool:
        return bool(self.dense.weight.astype("bool").any())

    def forward(self, states: paddle.Tensor) -> None:
        return None


def first_position(config: Mapping[str, Any]) -> int:
    if not config["model_type"].endswith("roberta"):
        return 0
    pad = config.get("pad_token_id")
    return 2 if pad is None else pad + 1


def longest_input(config: Mapping[str, Any]) -> int | None:
    """The most tokens that a model's positions cover."""
    length = context_length({"max_position_embeddings": 512, **config} if is_encoder(config) else dict(config))
    return length and length - first_position(config)


def torch_name(name: str) -> str:
    """What transformers calls a weight of PaddleNLP's BertModel."""
    for ours, theirs in _TORCH_PARTS.items():
        name = re.sub(ours, theirs, name)
    return name


def paddle_name(name: str) -> str:
    """The reverse, for the layers of the encoder."""
    for ours, theirs in _TORCH_PARTS.items():
        name = name.replace(theirs, ours.replace("\\", ""))
    return name


def _check(settings: Mapping[str, Any], path: Path) -> None:
    for key in _SIZES:
        if type(settings.get(key)) is not int or settings[key] < 1:
            raise UserError(f"{path}: {key} must be a positive integer, not {settings.get(key)!r}. Correct the file.")
    if settings["hidden_size"] % settings["num_attention_heads"]:
        raise UserError(f"{path}: num_attention_heads does not divide hidden_size. Correct the file.")
    plain: dict[str, list[Any]] = {
        "position_embedding_type": ["absolute"],
        "hidden_act": [*ACTIVATIONS],
        "pool_act": ["tanh"],
    }
    for key, values in (plain | dict.fromkeys(("is_decoder", "add_cross_attention", "fuse"), [False])).items():
        if settings.get(key) not in (None, *values):
            raise UserError(f"{path} asks for {key}={settings[key]!r}, which is not offered. Choose another model.")


def construct_encoder(settings: Mapping[str, Any], folder: Path) -> Any:
    _check(settings, folder / "config.json")
    cls = next(c for c in (BertConfig, RobertaConfig, XlmRobertaConfig) if c.model_type == settings["model_type"])
    values = {key: default if settings.get(key) is None else settings[key] for key, default in SHAPING.items()}
    values["pad_token_id"] = values["pad_token_id"] or max(first_position(settings) - 1, 0)
    config = cls(**{**values, "hidden_act": "gelu"}, dtype=settings["dtype"])
    encoder = BertModel(config)
    encoder.config.hidden_act, encoder.pooler = values["hidden_act"], KeptPooler(config.hidden_size)
    for layer in encoder.sublayers():
        if isinstance(layer, paddle.nn.LayerNorm):
            layer._epsilon = config.layer_norm_eps  # PaddleNLP sets this only as it draws random weights
    for layer in encoder.encoder.layers:
        layer.activation = _PLAIN_ACTIVATIONS[ACTIVATIONS[values["hidden_act"]]]
    return encoder


def _gelu_tanh(x: paddle.Tensor) -> paddle.Tensor:
    return paddle.nn.functional.gelu(x, approximate=True)


_PLAIN_ACTIVATIONS = {"gelu": paddle.nn.functional.gelu, "relu": paddle.nn.functional.relu, "gelu_tanh": _gelu_tanh}
