"""What the runners share on the stock path, where the model's own `forward` runs on a padded batch."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.data.batching.batches import ROW_ENDS, Batch, as_array, dense_mask
from paddle_trainers.framework import paddle

Tensor: TypeAlias = paddle.Tensor


def stock_inputs(batch: Batch) -> dict[str, Any]:
    """The batch as a PaddleNLP model takes it."""
    inputs = {key: value for key, value in batch.items() if key != "token_type_ids"}
    if inputs.get(ROW_ENDS) is not None and as_array(inputs[ROW_ENDS]).size == as_array(inputs["input_ids"]).size:
        row_ends = as_array(inputs.pop(ROW_ENDS))
        inputs["attention_mask"] = dense_mask(row_ends)[:, 0]
    for key, value in inputs.items():
        if isinstance(value, np.ndarray | list):
            inputs[key] = paddle.to_tensor(value)
    return inputs


def logits_of(outputs: Tensor | Mapping[str, Tensor] | Sequence[Tensor]) -> Tensor:
    """From whatever a model's `forward` returns when it is given no labels."""
    if isinstance(outputs, paddle.Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs[0]
