"""A causal language model's log-probability of each answer to a prompt, and the gradient of a loss on those.

The fast path runs a row's prompt once for all its answers. The stock path runs each answer as a row of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from paddle_trainers.data.batching.answers import AnswerRow, padded_answers
from paddle_trainers.data.batching.batches import IGNORE_INDEX, real_positions
from paddle_trainers.data.batching.groups import split_by_tokens
from paddle_trainers.data.batching.merged import MergedRows, merged_length
from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.kernels.operands import AttentionOptions, Spans
from paddle_trainers.kernels.projection import Projection, token_flops
from paddle_trainers.models.rope import Rope
from paddle_trainers.runners.causal_lm import group_limit, stock_logits, stock_training_flops
from paddle_trainers.runners.fast_model import FastLanguageModel
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.stock import attention_inputs
from paddle_trainers.runners.token_loss import backward_from_logits, logit_chunks, run_in_chunks
from paddle_trainers.runners.transformer import Attend, TransformerStack
from paddle_trainers.totals import Totals

Tensor: TypeAlias = paddle.Tensor
# From some rows of a batch and their log-probabilities, to the gradient of those rows' summed loss by each of them.
LossGradient: TypeAlias = Callable[[slice, np.ndarray], np.ndarray]
# The same for one group of rows: from each sequence's log-probability to its negative's weight in the backward pass.
_Weigh: TypeAlias = Callable[[np.ndarray], np.ndarray]


def log_probs(model: paddle.nn.Layer, rows: Sequence[AnswerRow], options: ForwardOptions) -> np.ndarray:
    """[rows, answers], with no gradient."""
    with paddle.no_grad():
        values, _ = run(model, rows, options, None)
    return values


def run(
    model: paddle.nn.Layer,
    rows: Sequence[AnswerRow],
    options: ForwardOptions,
    loss_gradient: LossGradient | None,
    *,
    at_once: bool = False,
) -> tuple[np.ndarray, Totals]:
    """The log-probabilities [rows, answers], and the work done. Adds up the gradient of `options.scale` x the loss.

    `at_once` is for a loss in which each row depends on the others, so that they cannot run in groups.
    """

    def weigh(group: slice, values: np.ndarray) -> np.ndarray:
        assert loss_gradient is not None and options.scale is not None
        return -options.scale * loss_gradient(group, values.reshape(-1, len(rows[0]))).ravel()

    if options.fast:
        fast_model = FastLanguageModel.of(model, options.dtype)
        tokens = np.array([merged_length(row) for row in rows])
        groups = split_by_tokens(tokens, None if at_once else group_limit(fast_model, options))
        run_group = partial(_run_fast, fast_model)
    else:
        groups = [slice(0, len(rows))]
        run_group = partial(_run_stock, model)
    results = [run_group(rows[group], options, partial(weigh, group) if loss_gradient else None) for group in groups]
    values = np.concatenate([part for part, _ in results]).reshape(len(rows), -1)
    return values, sum((work for _, work in results), Totals())


def _run_fast(
    model: FastLanguageModel, rows: Sequence[AnswerRow], options: ForwardOptions, weigh: _Weigh | None
) -> tuple[np.ndarray, Totals]:
    decoder = model.decoder
    merged = MergedRows.of(rows, _length_limits(decoder))
    options.clock.switch("forward")
    with options.autocast():
        hidden = decoder.hidden_states(
            merged.ids,
            merged.positions,
            _attention(decoder, merged),
            wanted=merged.target_tokens,
            row_lengths=merged.sequence_lengths,
            recompute=options.recompute and weigh is not None,
        )

    # A token's weight is known only once its whole row is scored, and by then its logits are gone. A frozen head's
    # backward pass can run first and be weighted afterwards. A trained head makes its logits a second time.
    head = partial(_head_pass, model, merged.target_labels, options)
    is_weighted_later = weigh is not None and _is_frozen(model.head.projection)
    states = hidden.detach()
    states.stop_gradient = not is_weighted_later
    values = merged.sum_by_sequence(-head(states, backward=is_weighted_later))
    if weigh is None:
        return values, Totals()

    weights = paddle.to_tensor(merged.sum_by_target(weigh(values))[:, None], "float32")
    if is_weighted_later:
        options.clock.switch("backward")
        paddle.autograd.backward(hidden, (states.grad.astype("float32") * weights).astype(hidden.dtype))
    else:
        head(hidden, backward=True, weights=weights)
    flops = decoder.training_flops(merged.lengths) - decoder.training_flops(merged.shared_lengths)
    return values, Totals(flops=flops + token_flops([model.head.projection]) * len(merged.target_labels))


def _length_limits(decoder: TransformerStack) -> set[int]:
    """LongRoPE turns every position of a sequence at other frequencies once it is longer than this."""
    rotaries = (block.attention.rotary for block in decoder.spec.blocks)
    return {rotary.short_length for rotary in rotaries if isinstance(rotary, Rope) and rotary.short_length}


def _attention(decoder: TransformerStack, merged: MergedRows) -> Spans | Attend:
    """Each sequence's own tokens are the queries, and all its tokens the keys. So no answer sees another."""
    if not merged.shared_lengths.any():
        return Spans(merged.lengths)
    own_lengths = merged.lengths - merged.shared_lengths
    sequences = np.flatnonzero(own_lengths)
    queries = Spans(own_lengths[sequences])
    keys = Spans(merged.lengths[sequences])
    key_tokens = paddle.to_tensor(np.concatenate([merged.paths[sequence] for sequence in sequences]))
    heads = decoder.heads

    def attend(block: int, qkv: Tensor, options: AttentionOptions) -> Tensor:
        q, kv = qkv.split([heads.query_width, heads.kv_width], axis=1)
        return decoder.ops.general_attention(q, paddle.gather(kv, key_tokens), queries, keys, heads, options)

    return attend


def _is_frozen(head: Projection) -> bool:
    has_trained_bias = head.bias is not None and not head.bias.stop_gradient
    return head.weight.stop_gradient and head.lora is None and head.epilogue is None and not has_trained_bias


def _head_pass(
    model: FastLanguageModel,
    labels: np.ndarray,
    options: ForwardOptions,
    hidden: Tensor,
    *,
    backward: bool,
    weights: Tensor | None = None,
) -> np.ndarray:
    """Each label's negative log-probability. With `backward`, adds up their gradient, each times any `weights`."""

    def chunk_loss(states: Tensor, targets: np.ndarray) -> Tensor:
        options.clock.switch("forward")
        with options.autocast(), paddle.set_grad_enabled(backward):
            logits = model.uncapped_logits(states)
        classes = paddle.to_tensor(labels[targets])
        losses = model.decoder.ops.cross_entropy(logits, classes, 0.0, 1.0 if backward else None, model.head.cap)
        if losses.gradient is not None:
            options.clock.switch("backward")
            if weights is not None:
                losses.gradient.multiply_(weights[targets[0] : targets[-1] + 1].astype(losses.gradient.dtype))
            backward_from_logits(logits, losses.gradient)
        return losses.nll

    chunks = logit_chunks(model, hidden, np.arange(len(labels)))
    return paddle.concat(run_in_chunks(hidden, chunks, chunk_loss, backward=backward)).numpy()


def _run_stock(
    model: paddle.nn.Layer, rows: Sequence[AnswerRow], options: ForwardOptions, weigh: _Weigh | None
) -> tuple[np.ndarray, Totals]:
    batch = padded_answers([answer for row in rows for answer in row], pad_id=0)
    labelled = batch["labels"] != IGNORE_INDEX
    sequences, _ = np.nonzero(labelled)
    work = Totals(padded_tokens=int((~real_positions(batch)).sum()))
    with attention_inputs(model, batch, options.dtype) as inputs:
        logits = stock_logits(model, batch, inputs, options)
        logits = paddle.gather(logits.reshape([-1, logits.shape[-1]]), paddle.to_tensor(np.flatnonzero(labelled)))
        nll = reference.token_losses(logits, paddle.to_tensor(batch["labels"][labelled]), 0.0).nll
        values = np.bincount(sequences, -nll.numpy())
        if weigh is not None:
            weights = paddle.to_tensor(weigh(values)[sequences], "float32")
            options.clock.switch("backward")
            (nll * weights).sum().backward()
            work += Totals(flops=stock_training_flops(model, batch))
    return values, work
