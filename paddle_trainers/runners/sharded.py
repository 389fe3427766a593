"""A decoder under sequence parallelism: each rank of the group runs its shard of every row's tokens."""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from paddle_trainers import sums
from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.data.batching.sequences import Sequences
from paddle_trainers.data.batching.unpadded import UnpaddedBatch
from paddle_trainers.framework import paddle
from paddle_trainers.parallel.sequence import SequenceParallelGroup, SequenceShard
from paddle_trainers.runners.fast_model import FastLanguageModel
from paddle_trainers.runners.neftune import embed_with_noise
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.token_loss import combine, loss_from_hidden
from paddle_trainers.runners.transformer import Attend, TransformerStack
from paddle_trainers.totals import Totals

Tensor: TypeAlias = paddle.Tensor


def sharded_loss(
    model: FastLanguageModel, rows: UnpaddedBatch, options: ForwardOptions, group: SequenceParallelGroup
) -> tuple[Totals, np.ndarray]:
    """The whole group's sums and predictions. The labels were shifted before the rows are split.

    Without `read_likeliest` the ranks exchange neither, and the sums are the whole group's once they are averaged.
    """
    shard = SequenceShard(rows.lengths, group, options.clock)
    labels = rows.labels[shard.tokens]
    wanted = np.flatnonzero(shard.real & ((labels != IGNORE_INDEX) | options.predict))
    with options.autocast():
        hidden = model.decoder.forward(
            paddle.gather(embed_with_noise(model.decoder, rows, options.noise), paddle.to_tensor(shard.tokens)),
            rows.positions[shard.tokens],
            _across_ranks(model.decoder, shard),
            wanted=wanted if len(wanted) else np.zeros(1, np.int64),  # the other ranks need this one in any case
            row_lengths=shard.row_lengths,
            recompute=options.recompute,
        )

    if len(wanted):
        # The ranks' gradients are parts of a sum, and will be averaged.
        scale = None if options.scale is None else options.scale * group.size
        totals, predictions = loss_from_hidden(model, hidden, labels[wanted], replace(options, scale=scale))
    else:
        totals, predictions = combine([])
        if options.scale is not None and not hidden.stop_gradient:
            # The other ranks' gradients pass through this rank's keys and values.
            paddle.autograd.backward(hidden, paddle.zeros_like(hidden))

    if not options.read_likeliest:
        return Totals.of(value * group.size for value in totals.values()), predictions
    totals = Totals.of(sums.read(totals.values()))
    by_rank = group.gather(((totals, predictions), shard.tokens[wanted]))
    totals, predictions = combine([result for result, _ in by_rank])
    token_numbers = np.concatenate([tokens for _, tokens in by_rank])
    return totals, predictions[np.argsort(token_numbers)]


def sharded_states(
    decoder: TransformerStack,
    rows: Sequences,
    wanted: np.ndarray | None,
    options: ForwardOptions,
    group: SequenceParallelGroup,
) -> Tensor:
    """On every rank, the final hidden states of the `wanted` tokens, or of all."""
    shard = SequenceShard(rows.lengths, group, options.clock)
    own_wanted, places = shard.locate(wanted)
    states = decoder.hidden_states(
        rows.ids[shard.tokens],
        rows.positions[shard.tokens],
        _across_ranks(decoder, shard),
        wanted=own_wanted,
        row_lengths=shard.row_lengths,
        recompute=options.recompute,
    )
    # Every rank goes on to the same loss, so N times its gradient comes back. The average over ranks needs just that.
    return shard.collect(states, places)


def _across_ranks(decoder: TransformerStack, shard: SequenceShard) -> Attend:
    return lambda _, qkv, options: shard.attend(decoder.ops, decoder.heads, qkv, options)
