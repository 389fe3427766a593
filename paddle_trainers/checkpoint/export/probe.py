"""A model's logits on a few fixed passages, to tell how far apart two versions of it are."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.framework import paddle
from paddle_trainers.models.config import decoder_start_id, longest_input
from paddle_trainers.models.families import family_of_model
from paddle_trainers.runners.stock import logits_of
from paddle_trainers.runners.task_model import TaskModel

_PASSAGES = (
    "The old mill by the river is now a small pub. It serves soup at noon, and most of its guests arrive by bicycle.",
    "Question: My card was charged twice on 14 March. What should I do?\nAnswer: Call your bank and ask for a refund.",
    "def mean(values):\n    # An empty list has no mean.\n    return sum(values) / len(values)\n",
    "Water boils at a lower temperature on a mountain, because the air is thinner. 山上的水不到一百度就开了。",
)
_MOST_TOKENS = 48  # of a passage


def probe_rows(tokenizer: TextTokenizer, config: Mapping[str, Any]) -> list[list[int]]:
    """The passages as tokens that a model of this config has."""
    length = min(longest_input(config) or _MOST_TOKENS, _MOST_TOKENS)
    rows = tokenizer.encode_many(_PASSAGES)
    return [[token for token in row if token < config["vocab_size"]][:length] for row in rows]


def probe_logits(model: paddle.nn.Layer, rows: list[list[int]]) -> np.ndarray:
    """A row of logits for each token. A task model gives its head's outputs, or with no head, its last states."""
    model.eval()
    with paddle.no_grad():
        outputs = [_forward(model, row).numpy() for row in rows]
    return np.concatenate([each.reshape(-1, each.shape[-1]) for each in outputs])


def _forward(model: paddle.nn.Layer, row: list[int]) -> paddle.Tensor:
    ids = paddle.to_tensor([row])
    if isinstance(model, TaskModel):
        return model(ids) if model.heads else model.backbone(ids, return_dict=False)[0]
    inputs = {"input_ids": ids}
    if family_of_model(model).is_encoder_decoder:
        inputs["decoder_input_ids"] = paddle.to_tensor([[decoder_start_id(model.config), *row[:-1]]])
    logits = logits_of(model(**inputs, return_dict=True))
    return logits - logits.mean(axis=-1, keepdim=True)  # what all tokens share changes no probability


def logit_gap(first: np.ndarray, second: np.ndarray) -> float:
    """The root mean square of the differences, over the tokens that both vocabularies have."""
    width = min(first.shape[1], second.shape[1])
    differences = first[:, :width] - second[:, :width]
    return float(np.sqrt(np.square(differences, out=differences).mean(dtype=np.float64)))


def undone_share(untuned: np.ndarray, tuned: np.ndarray, rounded: np.ndarray) -> float:
    """How far `rounded` has gone back along the line from `tuned` to `untuned`. Mere noise goes neither way."""
    width = min(untuned.shape[1], tuned.shape[1])
    tuning = tuned[:, :width] - untuned[:, :width]
    loss = tuned[:, :width] - rounded[:, :width]
    length = np.square(tuning).sum(dtype=np.float64)
    return float((loss * tuning).sum(dtype=np.float64) / length) if length else 0.0
