"""Token accuracy under teacher forcing."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from paddle_trainers.errors import UserError

_IGNORED_LABEL = -100


class PredictionsAndLabels(Protocol):
    """Such as PaddleNLP's `EvalPrediction`, which cannot be imported without Paddle."""

    @property
    def predictions(self) -> ArrayLike: ...

    @property
    def label_ids(self) -> ArrayLike: ...


def compute_metrics_not_do_generation(eval_preds: PredictionsAndLabels) -> dict[str, float]:
    """`accuracy`: the share of right predictions among the positions whose label is not -100.

    `eval_preds.label_ids` is [rows, length]. `eval_preds.predictions` holds ids of that shape, ids of shape
    [rows, length, 1], or logits of shape [rows, length, vocabulary].
    """
    predictions = np.asarray(eval_preds.predictions)
    labels = np.asarray(eval_preds.label_ids)
    if predictions.ndim == labels.ndim + 1 and predictions.shape[:-1] == labels.shape:
        predictions = predictions[..., 0] if predictions.shape[-1] == 1 else predictions.argmax(-1)
    if predictions.shape != labels.shape:
        raise UserError(
            f"Predictions of shape {list(predictions.shape)} do not match labels of shape {list(labels.shape)}. "
            "Pass one id, or one row of logits, for each label. Score generated text with compute_metrics."
        )
    supervised = labels != _IGNORED_LABEL
    if not supervised.any():
        raise UserError("Accuracy needs a label other than -100, and there is none. Check that the rows have targets.")
    return {"accuracy": float((predictions == labels)[supervised].mean())}
