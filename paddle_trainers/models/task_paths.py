"""The two ways to run a task model on some sequences. Both give the same outputs and the same gradients."""

from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.adapters.held import adapters_of
from paddle_trainers.data.batches import padded
from paddle_trainers.data.task_batches import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.models.encoder_layers import EncoderLayers, encoder_obstacle
from paddle_trainers.models.llama_layers import LlamaLayers, layers_obstacle
from paddle_trainers.models.paths import Pass
from paddle_trainers.models.task_models import TaskModel
from paddle_trainers.parallel.sequence import Share

Tensor: TypeAlias = paddle.Tensor


def obstacle(model: TaskModel) -> str | None:
    """Why the fast path would not compute what the model's `forward` does; None if it would."""
    if type(model).forward is not TaskModel.forward:
        return f"{type(model).__name__} has its own forward"
    if model.causal and model.base_model_prefix != "llama":
        return f"the backbone is a {type(model.backbone).__name__}, not a LlamaModel"
    return (layers_obstacle if model.causal else encoder_obstacle)(model.backbone)


def _llama_states(layers: LlamaLayers, rows: Sequences, wanted: np.ndarray | None, how: Pass) -> Tensor:
    if how.team is None:
        attend = layers.within(Spans(rows.lengths))
        return layers.hidden(layers.embed(rows.ids), rows.positions, attend, wanted, how.recompute)
    share = Share(rows.lengths, how.team, how.clock)
    own, places = share.locate(wanted)
    x, positions = layers.embed(rows.ids[share.tokens]), rows.positions[share.tokens]
    states = layers.hidden(x, positions, lambda _, qkv: share.attend(layers.ops, layers.heads, qkv), own, how.recompute)
    # Every rank goes on to the same loss, so N times its gradient comes back. The average over ranks needs just that.
    return share.collect(states, places)


def run_fast(model: TaskModel, rows: Sequences, how: Pass) -> tuple[Tensor, int]:
    """The outputs, with a row for each sequence or for a span head each token, and the FLOPs of training on them."""
    wanted = model.head.reads(rows.lengths)
    layers: Any
    with how.autocast():
        if model.causal:
            layers = LlamaLayers(model, how.dtype)
            states = _llama_states(layers, rows, wanted, how)
            flops = layers.training_flops(len(rows.ids), 0, int((rows.lengths * (rows.lengths + 1) // 2).sum()))
        else:
            layers = EncoderLayers(model.backbone, how.dtype)
            x = layers.embed(rows.ids, rows.types, rows.positions + model.first_position)
            states = layers.hidden(x, Spans(rows.lengths), wanted, how.recompute)
            flops = layers.training_flops(rows.lengths)
        return model.outputs(states, rows.lengths), flops


def run_stock(model: TaskModel, rows: Sequences, how: Pass, width: int) -> Tensor:
    """The same outputs through the model's own `forward`, on sequences padded to `width`."""
    real = np.arange(width) < rows.lengths[:, None]
    ids, types = (padded(rows.by_sequence(values), 0, width) for values in (rows.ids, rows.types))
    held = adapters_of(model)
    run = model.run_head if held is not None and held.branches[1:] else model  # one member of a Parallel at a time
    with how.autocast():
        outputs = run(*(paddle.to_tensor(x.astype(np.int64)) for x in (ids, real, types)))
    return (
        outputs if outputs.ndim == 2 else paddle.gather(outputs.flatten(0, 1), paddle.to_tensor(np.flatnonzero(real)))
    )
