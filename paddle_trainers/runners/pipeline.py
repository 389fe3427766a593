"""A causal language model under pipeline parallelism, where Paddle's schedule runs the stages and we give the loss."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from paddle_trainers.data.batching.batches import IGNORE_INDEX, ROW_ENDS, Batch, as_array, real_positions
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.stock import attention_inputs
from paddle_trainers.totals import Totals

# isort: split
from paddle.distributed.fleet.meta_parallel import PipelineParallel

Tensor: TypeAlias = paddle.Tensor


def run(
    pipe: PipelineParallel,
    batches: Sequence[Batch],
    options: ForwardOptions,
    schedule: Callable[[dict[str, Tensor]], object],
) -> Totals:
    """The sums of a step's batches, on every stage. `schedule` takes their rows through the pipeline."""
    stage = pipe._layers
    batch = _joined(batches, pipe.accumulate_steps * pipe.micro_batch_size)
    sums = paddle.zeros([3], "float64")  # the objective, the loss without smoothing, and the right predictions
    # The pipeline divides each micro-batch's loss by their number, unless it is told not to.
    weight = (options.scale or 0.0) * (1 if pipe._delay_scale_loss else pipe.accumulate_steps)

    def weighted_loss(logits: Tensor, labels: Tensor) -> Tensor:
        with paddle.amp.auto_cast(False):
            labels = labels.flatten()
            counted = (labels != IGNORE_INDEX).astype("float32")
            losses = reference.token_losses(logits.reshape([-1, logits.shape[-1]]), labels.clip(0), options.smoothing)
            objective = (losses.objective * counted).sum()
            found = [objective, (losses.nll * counted).sum(), (losses.best == labels).astype("float32").sum()]
            sums.add_(paddle.stack(found).detach().astype("float64"))
            return objective * weight

    stage._loss_fn = [weighted_loss]
    pipe._p2p_helper.clear_meta_cache()  # it would expect the last step's length
    with attention_inputs(stage, batch, options.dtype) as inputs:
        schedule(inputs)
    paddle.distributed.all_reduce(sums, group=pipe.pp_group)
    objective, nll, correct = sums.unbind()
    return Totals(
        padded_tokens=batch["labels"].size - sum(int(real_positions(each).sum()) for each in batches),
        objective=objective,
        nll=nll,
        judged=int((batch["labels"] != IGNORE_INDEX).sum()),
        correct=correct,
    )


def _joined(batches: Sequence[Batch], rows: int) -> dict[str, np.ndarray]:
    """A pipeline's micro-batches all have one shape, so the batches are padded to the longest and filled up."""
    length = max(as_array(batch["input_ids"]).shape[1] for batch in batches)
    fills = {"input_ids": 0, "labels": IGNORE_INDEX, "position_ids": 0, "attention_mask": 0, ROW_ENDS: length}
    joined = {}
    for name in [name for name in fills if batches[0].get(name) is not None]:
        joined[name] = np.full((rows, length), fills[name], np.int64)
        start = 0
        for batch in batches:
            values = as_array(batch[name])
            shape = as_array(batch["input_ids"]).shape
            if values.size != shape[0] * shape[1]:
                raise UserError(f"A pipeline takes one {name} value a position. Give joined rows as {ROW_ENDS}.")
            joined[name][start : start + shape[0], : shape[1]] = values.reshape(shape)
            start += shape[0]
    return joined
