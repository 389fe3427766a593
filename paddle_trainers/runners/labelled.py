"""The two ways to run a task model on some sequences. Both give the same outputs and the same gradients.

The outputs have a row for each sequence, or for each token if the head labels tokens.
"""

from typing import TypeAlias

import numpy as np

from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.data.batching.batches import padded
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.runners.fast_model import FastEncoder, stacks_of
from paddle_trainers.runners.options import CPU_GROUP_TOKENS, ForwardOptions
from paddle_trainers.runners.sharded import sharded_states
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.runners.transformer import TransformerStack
from paddle_trainers.totals import Totals

Tensor: TypeAlias = paddle.Tensor


def groups(rows: Sequences, options: ForwardOptions) -> list[Sequences]:
    """On a CPU the fast path runs some rows at a time, and holds only their activations."""
    in_groups = options.fast and paddle.get_device() == "cpu"
    return list(rows.groups(CPU_GROUP_TOKENS)) if in_groups else [rows]


def run(model: TaskModel, rows: Sequences, options: ForwardOptions, width: int) -> tuple[Tensor, Totals]:
    """The outputs and the work done, on the path that `options` names. `width` is the padded batch's."""
    options.clock.switch("forward")
    if options.fast:
        outputs, flops = run_fast(model, rows, options)
        return outputs, Totals(flops=flops)
    padding = Totals(padded_tokens=width * len(rows.lengths) - len(rows.ids))
    return run_stock(model, rows, options, width), padding


def run_fast(model: TaskModel, rows: Sequences, options: ForwardOptions) -> tuple[Tensor, int]:
    """The outputs, and the FLOPs of training on them."""
    wanted = model.head.reads(rows.lengths)
    with options.autocast():
        if model.causal:
            _, stack = stacks_of(model.backbone, options.dtype)
            states = _decoder_states(stack, rows, wanted, options)
        else:
            encoder = FastEncoder(model.backbone, options.dtype)
            stack = encoder.stack
            states = encoder.encode(rows, wanted, first_position=model.first_position, recompute=options.recompute)
        return model.outputs(states, rows.lengths), stack.training_flops(rows.lengths)


def _decoder_states(
    decoder: TransformerStack, rows: Sequences, wanted: np.ndarray | None, options: ForwardOptions
) -> Tensor:
    if options.sequence_group:
        return sharded_states(decoder, rows, wanted, options, options.sequence_group)
    spans = Spans(rows.lengths)
    return decoder.hidden_states(rows.ids, rows.positions, spans, wanted=wanted, recompute=options.recompute)


def run_stock(model: TaskModel, rows: Sequences, options: ForwardOptions, width: int) -> Tensor:
    """Through the model's own `forward`, on sequences padded to `width`."""
    real = np.arange(width) < rows.lengths[:, None]
    ids = padded(rows.by_sequence(rows.ids), 0, width)
    token_types = padded(rows.by_sequence(rows.types), 0, width)
    inputs = [paddle.to_tensor(array.astype(np.int64)) for array in (ids, real, token_types)]
    adapters = adapters_of(model)
    # The members of a Parallel are trained one at a time, and `forward` would run them all.
    is_parallel = adapters is not None and len(adapters.branches) > 1
    with options.autocast():
        outputs = model.run_head(*inputs) if is_parallel else model(*inputs)
    if outputs.ndim == 2:
        return outputs
    return paddle.gather(outputs.flatten(0, 1), paddle.to_tensor(np.flatnonzero(real)))
