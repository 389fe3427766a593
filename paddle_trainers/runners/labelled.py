"""The two ways to run a task model on some sequences. Both give the same outputs and the same gradients."""

from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.data.batching.batches import padded
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.parallel.sequence import SequenceShard
from paddle_trainers.runners.causal_lm import CPU_GROUP_TOKENS, ForwardOptions
from paddle_trainers.runners.encoder_layers import EncoderLayers, encoder_unsupported_reason
from paddle_trainers.runners.llama_layers import LlamaLayers, layers_unsupported_reason
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.totals import Totals

Tensor: TypeAlias = paddle.Tensor


def unsupported_reason(model: TaskModel) -> str | None:
    """Why the fast path would not compute what the model's `forward` does; None if it would."""
    if type(model).forward is not TaskModel.forward:
        return f"{type(model).__name__} has its own forward"
    if model.causal and model.base_model_prefix != "llama":
        return f"the backbone is a {type(model.backbone).__name__}, not a LlamaModel"
    return (layers_unsupported_reason if model.causal else encoder_unsupported_reason)(model.backbone)


def _llama_states(layers: LlamaLayers, rows: Sequences, wanted: np.ndarray | None, options: ForwardOptions) -> Tensor:
    if options.sequence_group is None:
        attend = layers.within(Spans(rows.lengths))
        return layers.hidden(layers.embed(rows.ids), rows.positions, attend, wanted, options.recompute)
    share = SequenceShard(rows.lengths, options.sequence_group, options.clock)
    own, places = share.locate(wanted)
    x, positions = layers.embed(rows.ids[share.tokens]), rows.positions[share.tokens]
    states = layers.hidden(
        x, positions, lambda _, qkv: share.attend(layers.ops, layers.heads, qkv), own, options.recompute
    )
    # Every rank goes on to the same loss, so N times its gradient comes back. The average over ranks needs just that.
    return share.collect(states, places)


def run_fast(model: TaskModel, rows: Sequences, options: ForwardOptions) -> tuple[Tensor, int]:
    """The outputs, with a row for each sequence or for a span head each token, and the FLOPs of training on them."""
    wanted = model.head.reads(rows.lengths)
    layers: Any
    with options.autocast():
        if model.causal:
            layers = LlamaLayers(model, options.dtype)
            states = _llama_states(layers, rows, wanted, options)
            flops = layers.training_flops(len(rows.ids), 0, int((rows.lengths * (rows.lengths + 1) // 2).sum()))
        else:
            layers = EncoderLayers(model.backbone, options.dtype)
            x = layers.embed(rows.ids, rows.types, rows.positions + model.first_position)
            states = layers.hidden(x, Spans(rows.lengths), wanted, options.recompute)
            flops = layers.training_flops(rows.lengths)
        return model.outputs(states, rows.lengths), flops


def run_stock(model: TaskModel, rows: Sequences, options: ForwardOptions, width: int) -> Tensor:
    """The same outputs through the model's own `forward`, on sequences padded to `width`."""
    real = np.arange(width) < rows.lengths[:, None]
    ids, types = (padded(rows.by_sequence(values), 0, width) for values in (rows.ids, rows.types))
    held = adapters_of(model)
    run = model.run_head if held is not None and held.branches[1:] else model  # one member of a Parallel at a time
    with options.autocast():
        outputs = run(*(paddle.to_tensor(x.astype(np.int64)) for x in (ids, real, types)))
    return (
        outputs if outputs.ndim == 2 else paddle.gather(outputs.flatten(0, 1), paddle.to_tensor(np.flatnonzero(real)))
    )


def run(model: TaskModel, rows: Sequences, options: ForwardOptions, width: int) -> tuple[Tensor, Totals]:
    """The outputs and the work done, on the path that `options` names. `width` is the padded batch's."""
    options.clock.switch("forward")
    if options.fast:
        outputs, flops = run_fast(model, rows, options)
        return outputs, Totals(flops=flops)
    padding = Totals(padded_tokens=width * len(rows.lengths) - len(rows.ids))
    return run_stock(model, rows, options, width), padding


def groups(rows: Sequences, options: ForwardOptions) -> list[Sequences]:
    """On a CPU the fast path runs some rows at a time, and holds only their activations."""
    in_groups = options.fast and paddle.get_device() == "cpu"
    return list(rows.groups(CPU_GROUP_TOKENS)) if in_groups else [rows]
