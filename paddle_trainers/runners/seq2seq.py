"""The two ways to run an encoder-decoder on a batch. Both give the same sums and the same gradients.

A batch has input_ids, attention_mask, decoder_input_ids and labels, as `data.pairs.complete` leaves it. With
`predict`, both also return the most likely token at each position up to a row's last label.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import IGNORE_INDEX, real_positions
from paddle_trainers.data.batching.seq2seq import BATCH_KEYS
from paddle_trainers.data.batching.unpadded import NotPackable
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Spans, token_flops
from paddle_trainers.runners import causal_lm as paths
from paddle_trainers.runners.seq2seq_layers import layers_of
from paddle_trainers.runners.token_loss import loss_from_hidden, loss_from_logits
from paddle_trainers.totals import Totals

# A token passes through one of the two stacks, so twice a Llama's tokens hold about as much.
CPU_GROUP_TOKENS = 2 * paths.CPU_GROUP_TOKENS


def target_positions(batch: Mapping[str, Any]) -> np.ndarray:
    """What the decoder has to run: each row up to its last label."""
    return real_positions({"labels": batch["labels"]})


def _unpadded(ids: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray, Spans]:
    """The ids, their positions and their rows."""
    return ids[real], np.nonzero(real)[1], Spans(real.sum(axis=1))


def _groups(tokens: np.ndarray, limit: float) -> Iterator[np.ndarray]:
    """The numbers of the rows that have tokens, in runs of about equal size and of about `limit` tokens at most."""
    rows = np.flatnonzero(tokens)
    ends, count = np.cumsum(tokens[rows]), max(1, int(np.ceil(tokens.sum() / limit)))
    group = (ends - tokens[rows] // 2 - 1) * count // max(1, tokens.sum())
    return (rows[group == number] for number in np.unique(group))


def _run_group(model: Any, batch: Mapping[str, np.ndarray], options: paths.ForwardOptions) -> tuple[Totals, np.ndarray]:
    layers, real = layers_of(model, options.dtype), target_positions(batch)
    source, target = (
        _unpadded(batch["input_ids"], batch["attention_mask"] > 0),
        _unpadded(batch["decoder_input_ids"], real),
    )
    labels = batch["labels"][real]
    wanted = np.flatnonzero((labels != IGNORE_INDEX) | options.predict)
    options.clock.switch("forward")
    with options.autocast():
        memory = layers.encoder.hidden(*source, recompute=options.recompute)
        hidden = layers.decoder.hidden(*target, (memory, source[2]), options.recompute)
    if len(wanted) < len(labels):
        hidden = paddle.gather(hidden, paddle.to_tensor(wanted))
    totals, best = loss_from_hidden(layers, hidden, labels[wanted], options)
    if options.scale is not None:
        stacks = layers.encoder.training_flops(source[2]) + layers.decoder.training_flops(target[2], source[2])
        totals += Totals(flops=stacks + token_flops(layers.head) * len(wanted))
    return totals, best


def run_fast(model: Any, batch: Mapping[str, Any], options: paths.ForwardOptions) -> tuple[Totals, np.ndarray]:
    """May raise NotPackable."""
    if extra := sorted(batch.keys() - BATCH_KEYS):
        raise NotPackable(f"the key {extra[0]!r}")
    mask, targets = batch["attention_mask"], target_positions(batch).sum(axis=1)
    if ((np.diff(mask, prepend=0) > 0).sum(axis=1) > 1).any():
        raise NotPackable("a gap in a source's attention mask")
    limit = CPU_GROUP_TOKENS if paddle.get_device() == "cpu" else np.inf
    groups = _groups((mask.sum(axis=1) + targets) * (targets > 0), limit)
    results = [_run_group(model, {key: value[rows] for key, value in batch.items()}, options) for rows in groups]
    return sum((totals for totals, _ in results), Totals()), np.concatenate([targets[:0], *(ids for _, ids in results)])


def run_stock(model: Any, batch: Mapping[str, Any], options: paths.ForwardOptions) -> tuple[Totals, np.ndarray]:
    """Through the model's own `forward`."""
    inputs, real, labels = paths.stock_inputs(batch), target_positions(batch), batch["labels"].ravel()
    del inputs["labels"]
    padding = Totals(padded_tokens=int((~real).sum() + (batch["attention_mask"] == 0).sum()))
    wanted = np.flatnonzero((labels != IGNORE_INDEX) | (real.ravel() & options.predict))
    with options.autocast():
        logits = paths.logits_of(model(**inputs, use_cache=False, return_dict=True))
    totals, best = loss_from_logits(logits, labels, wanted, options)
    return padding + totals, best


def run(model: Any, batch: Mapping[str, Any], options: paths.ForwardOptions) -> tuple[Totals, np.ndarray]:
    """The batch's sums and predictions, on the path that `options` names if the batch can take it."""
    if options.fast:
        try:
            return run_fast(model, batch, options)
        except NotPackable as reason:
            notice(f"Batches with {reason} take the stock path.")
    if options.recompute:  # PaddleNLP's own fails on a CPU, and gives no gradient above a frozen embedding
        raise UserError(
            "recompute needs the fast path for an encoder-decoder, and this batch cannot take it. Turn it off."
        )
    return run_stock(model, batch, options)
