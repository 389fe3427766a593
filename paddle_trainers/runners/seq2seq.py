"""The two ways to run an encoder-decoder on a batch. Both give the same sums and the same gradients.

A batch has input_ids, attention_mask, decoder_input_ids and labels, as `Seq2SeqTokens.complete` leaves it. With
`options.predict`, both also return the most likely token at each position up to a row's last label.
"""

from typing import NamedTuple

import numpy as np

from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Batch, real_positions
from paddle_trainers.data.batching.groups import split_by_tokens
from paddle_trainers.data.batching.seq2seq import BATCH_KEYS
from paddle_trainers.data.batching.unpadded import NotPackable
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.kernels.projection import token_flops
from paddle_trainers.runners.fast_model import FastLanguageModel
from paddle_trainers.runners.options import CPU_GROUP_TOKENS, ForwardOptions
from paddle_trainers.runners.stock import logits_of, stock_inputs
from paddle_trainers.runners.token_loss import combine, loss_from_hidden, loss_from_logits
from paddle_trainers.runners.transformer import EncoderMemory
from paddle_trainers.totals import Totals

# A token passes through only one of the two stacks, so twice the tokens hold about as much.
CPU_SEQ2SEQ_GROUP_TOKENS = 2 * CPU_GROUP_TOKENS


class _UnpaddedTokens(NamedTuple):
    """A batch's sources or its targets, laid end to end."""

    ids: np.ndarray
    positions: np.ndarray
    spans: Spans

    @classmethod
    def of(cls, ids: np.ndarray, real: np.ndarray) -> "_UnpaddedTokens":
        _, columns = np.nonzero(real)
        return cls(ids[real], columns, Spans(real.sum(axis=1)))


def target_positions(batch: Batch) -> np.ndarray:
    """What the decoder has to run: each row up to its last label."""
    return real_positions({"labels": batch["labels"]})


def run(model: paddle.nn.Layer, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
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


def run_fast(model: paddle.nn.Layer, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    """Without the padding, through the kernels. May raise NotPackable."""
    unknown = sorted(batch.keys() - BATCH_KEYS)
    if unknown:
        raise NotPackable(f"the key {unknown[0]!r}")
    mask = batch["attention_mask"]
    runs_of_tokens = (np.diff(mask, prepend=0) > 0).sum(axis=1)
    if (runs_of_tokens > 1).any():
        raise NotPackable("a gap in a source's attention mask")

    target_lengths = target_positions(batch).sum(axis=1)
    labelled_rows = np.flatnonzero(target_lengths)
    row_tokens = (mask.sum(axis=1) + target_lengths)[labelled_rows]
    limit = CPU_SEQ2SEQ_GROUP_TOKENS if paddle.get_device() == "cpu" else None
    results = []
    for part in split_by_tokens(row_tokens, limit):
        group = {key: value[labelled_rows[part]] for key, value in batch.items()}
        results.append(_run_group(FastLanguageModel.of(model, options.dtype), group, options))
    return combine(results)


def _run_group(model: FastLanguageModel, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    encoder = model.encoder
    decoder = model.decoder
    assert encoder is not None, "the model is no encoder-decoder"
    real = target_positions(batch)
    source = _UnpaddedTokens.of(batch["input_ids"], batch["attention_mask"] > 0)
    target = _UnpaddedTokens.of(batch["decoder_input_ids"], real)
    labels = batch["labels"][real]
    wanted = np.flatnonzero((labels != IGNORE_INDEX) | options.predict)

    options.clock.switch("forward")
    with options.autocast():
        encoded = encoder.hidden_states(source.ids, source.positions, source.spans, recompute=options.recompute)
        memory = EncoderMemory(source.spans, target.spans, encoded)
        hidden = decoder.hidden_states(
            target.ids, target.positions, target.spans, memory=memory, recompute=options.recompute
        )
    if len(wanted) < len(labels):
        hidden = paddle.gather(hidden, paddle.to_tensor(wanted))
    totals, predictions = loss_from_hidden(model, hidden, labels[wanted], options)

    if options.scale is not None:
        flops = encoder.training_flops(source.spans.lengths)
        flops += decoder.training_flops(target.spans.lengths, source.spans.lengths)
        flops += token_flops([model.head.projection]) * len(wanted)
        totals += Totals(flops=flops)
    return totals, predictions


def run_stock(model: paddle.nn.Layer, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    """Through the model's own `forward`."""
    inputs = stock_inputs(batch)
    del inputs["labels"]
    real = target_positions(batch)
    labels = batch["labels"].ravel()
    wanted = np.flatnonzero((labels != IGNORE_INDEX) | (real.ravel() & options.predict))
    with options.autocast():
        logits = logits_of(model(**inputs, use_cache=False, return_dict=True))
    totals, predictions = loss_from_logits(logits, labels, wanted, options)
    padding = int((~real).sum() + (batch["attention_mask"] == 0).sum())
    return Totals(padded_tokens=padding) + totals, predictions
