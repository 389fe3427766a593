"""What the runners share on the stock path, where the model's own `forward` runs on a padded batch."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.adapters.wrappers import unwrapped
from paddle_trainers.data.batching.batches import ROW_ENDS, Batch, as_array, dense_mask, visible
from paddle_trainers.framework import paddle

# isort: split
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddlenlp.transformers.model_utils import unwrap_model

Tensor: TypeAlias = paddle.Tensor


def stock_inputs(batch: Batch) -> dict[str, Any]:
    """The batch as a PaddleNLP model takes it."""
    inputs = {key: value for key, value in batch.items() if key != "token_type_ids"}
    if _has_row_ends(inputs):
        inputs["attention_mask"] = dense_mask(as_array(inputs.pop(ROW_ENDS)))[:, 0]
    for key, value in inputs.items():
        if isinstance(value, np.ndarray | list):
            inputs[key] = paddle.to_tensor(value)
    return inputs


def _has_row_ends(batch: Batch) -> bool:
    return batch.get(ROW_ENDS) is not None and as_array(batch[ROW_ENDS]).size == as_array(batch["input_ids"]).size


def _knows_row_ends(model: paddle.nn.Layer) -> bool:
    """PaddleNLP's Llama and Qwen2 do. They ask flash attention for both a mask and causality, which it refuses."""
    return isinstance(model, PipelineLayer) or ROW_ENDS in inspect.signature(model.forward).parameters


@contextmanager
def attention_inputs(model: paddle.nn.Layer, batch: Batch, dtype: str | None) -> Iterator[dict[str, Any]]:
    """`stock_inputs`, with the mask in a form that the model's attention honours. Run both passes inside the block."""
    model = unwrap_model(model)
    if not _knows_row_ends(model):
        with plain_attention(model):  # a prefix is a cache of keys for the model inside
            yield stock_inputs(batch)
        return
    mask = None if batch.get("attention_mask") is None else visible(batch["attention_mask"])
    rest = {key: value for key, value in batch.items() if key != "attention_mask"}
    is_half = dtype is not None or model.parameters()[0].dtype != paddle.float32
    has_flash = getattr(model.config, "use_flash_attention", False) and is_half
    is_padded_on_the_right = mask is None or (mask.ndim == 2 and (mask[:, :-1] >= mask[:, 1:]).all())

    if is_padded_on_the_right and batch.get(ROW_ENDS) is None:
        yield stock_inputs(rest)  # no real token comes after the padding, so none sees it
    elif has_flash and (_has_row_ends(batch) or (batch.get(ROW_ENDS) is None and mask is not None and mask.ndim == 2)):
        row_ends = _row_ends(batch, mask)
        others = {key: value for key, value in rest.items() if key != ROW_ENDS}
        yield {**stock_inputs(others), ROW_ENDS: paddle.to_tensor(row_ends[:, None], "int32")}
    elif batch.get(ROW_ENDS) is not None and not _has_row_ends(batch):
        yield stock_inputs(rest)  # FlashMask's own forms
    else:
        with plain_attention(model):  # a pipeline would take an int64 mask for positions
            yield stock_inputs(rest if mask is None else {**rest, "attention_mask": mask})


def _row_ends(batch: Batch, mask: np.ndarray | None) -> np.ndarray:
    """For each position, the first one that no longer sees it. Padding is seen by itself alone."""
    shape = as_array(batch["input_ids"]).shape
    ends = as_array(batch[ROW_ENDS]).reshape(shape) if _has_row_ends(batch) else np.full(shape, shape[1])
    return ends if mask is None or mask.ndim > 2 else np.where(mask, ends, np.arange(shape[1]) + 1)


@contextmanager
def plain_attention(model: paddle.nn.Layer) -> Iterator[None]:
    """Without PaddleNLP's flash attention and its fused rotation, for a dense mask or a cache of keys."""
    switches = []
    if _knows_row_ends(unwrapped(model)):
        switches = [(model.config, "use_flash_attention"), *((layer, "use_fused_rope") for layer in model.sublayers())]
    switched = [(owner, name) for owner, name in switches if getattr(owner, name, False)]
    for owner, name in switched:
        setattr(owner, name, False)
    try:
        yield
    finally:
        for owner, name in switched:
            setattr(owner, name, True)


def logits_of(outputs: Tensor | Mapping[str, Tensor] | Sequence[Tensor]) -> Tensor:
    """From whatever a model's `forward` returns when it is given no labels."""
    if isinstance(outputs, paddle.Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs[0]
