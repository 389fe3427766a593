"""The two ways to run a causal language model on a batch. Both give the same sums and the same gradients."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import IGNORE_INDEX, ROW_ENDS, as_array, dense_mask, real_positions
from paddle_trainers.data.batching.unpadded import NotPackable, UnpaddedBatch, unpad
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.parallel.sequence import SequenceParallelGroup, SequenceShard
from paddle_trainers.runners.llama_layers import LlamaLayers, unsupported_reason
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.runners.token_loss import loss_from_hidden, loss_from_logits
from paddle_trainers.totals import Totals

Tensor: TypeAlias = paddle.Tensor
# A CPU gains nothing from more tokens at once, so a larger batch runs in groups of rows, to hold less memory.
CPU_GROUP_TOKENS = 768
CPU_LOGITS = 2**24  # MIGRATE: use runners.token_loss


def _noisy(embedded: Tensor, lengths: np.ndarray, alpha: float) -> Tensor:
    """NEFTune: adds uniform noise of size alpha / sqrt(row length x width)."""
    size = paddle.to_tensor(alpha / np.sqrt(np.maximum(lengths, 1) * embedded.shape[-1]), dtype="float32")
    return embedded + (paddle.uniform(embedded.shape, "float32") * size).astype(embedded.dtype)


def _embedded(layers: LlamaLayers, rows: UnpaddedBatch, options: ForwardOptions) -> Tensor:
    x = layers.embed(rows.ids)
    return _noisy(x, np.repeat(rows.lengths, rows.lengths)[:, None], options.noise) if options.noise else x


def _run_share(
    layers: LlamaLayers, rows: UnpaddedBatch, options: ForwardOptions, sequence_group: SequenceParallelGroup
) -> tuple[Totals, np.ndarray]:
    """Runs this rank's tokens, and returns what the whole team found. The labels were shifted before the split."""
    share = SequenceShard(rows.lengths, sequence_group, options.clock)
    labels = rows.labels[share.tokens]
    wanted = np.flatnonzero(share.real & ((labels != IGNORE_INDEX) | options.predict))
    with options.autocast():
        x, positions = (
            paddle.gather(_embedded(layers, rows, options), paddle.to_tensor(share.tokens)),
            rows.positions[share.tokens],
        )
        run = wanted if len(wanted) else np.zeros(1, np.int64)
        hidden = layers.hidden(
            x, positions, lambda _, qkv: share.attend(layers.ops, layers.heads, qkv), run, options.recompute
        )
    totals, best = Totals(), wanted
    if len(wanted):  # the ranks' gradients are parts of a sum, and will be averaged
        totals, best = loss_from_hidden(
            layers,
            hidden,
            labels[wanted],
            replace(options, scale=options.scale and options.scale * sequence_group.size),
        )
    elif options.scale is not None and not hidden.stop_gradient:  # the others' gradients pass through this rank's keys
        paddle.autograd.backward(hidden, paddle.zeros_like(hidden))
    sums, tokens, predicted = zip(*sequence_group.gather((totals, share.tokens[wanted], best)), strict=True)
    return sum(sums, Totals()), np.concatenate(predicted)[np.argsort(np.concatenate(tokens))]


def _run_group(layers: LlamaLayers, rows: UnpaddedBatch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    wanted = np.flatnonzero((rows.labels != IGNORE_INDEX) | options.predict)
    if not len(wanted):
        return Totals(), wanted
    options.clock.switch("forward")
    if options.sequence_group:
        return _run_share(layers, rows, options, options.sequence_group)
    with options.autocast():
        x, attend = _embedded(layers, rows, options), layers.within(Spans(rows.lengths))
        hidden = layers.hidden(x, rows.positions, attend, wanted, options.recompute)
    return loss_from_hidden(layers, hidden, rows.labels[wanted], options)


def _work(layers: LlamaLayers, rows: UnpaddedBatch, options: ForwardOptions) -> Totals:
    if options.scale is None:
        return Totals()
    pairs = int((rows.lengths * (rows.lengths + 1) // 2).sum())
    return Totals(flops=layers.training_flops(len(rows.ids), int((rows.labels != IGNORE_INDEX).sum()), pairs))


def run_fast(model: Any, batch: Mapping[str, Any], options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    """The batch's sums and, with `predict`, the most likely token at each real position. May raise NotPackable."""
    rows, layers = unpad(batch), LlamaLayers(model, options.dtype)
    limit = CPU_GROUP_TOKENS * (options.sequence_group.size if options.sequence_group else 1)
    groups = rows.groups(limit if layers.table.place.is_cpu_place() else len(rows.ids))
    results = [_run_group(layers, group, options) for group in groups]
    return sum((totals for totals, _ in results), _work(layers, rows, options)), np.concatenate(
        [rows.ids[:0], *(ids for _, ids in results)]
    )


def stock_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch as a PaddleNLP model takes it."""
    inputs = {key: value for key, value in batch.items() if key != "token_type_ids"}
    if inputs.get(ROW_ENDS) is not None and as_array(inputs[ROW_ENDS]).size == as_array(inputs["input_ids"]).size:
        inputs["attention_mask"] = dense_mask(as_array(inputs.pop(ROW_ENDS)))[:, 0]
    return {key: paddle.to_tensor(x) if isinstance(x, np.ndarray | list) else x for key, x in inputs.items()}


def logits_of(outputs: Any) -> Tensor:
    if isinstance(outputs, paddle.Tensor):
        return outputs
    return outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]


def run_stock(model: Any, batch: Mapping[str, Any], options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    """The same as `run_fast`, through the model's own `forward`."""
    inputs, real = stock_inputs(batch), real_positions(batch)
    labels = as_array(inputs.pop("labels")).astype(np.int64).ravel()
    wanted = np.flatnonzero((labels != IGNORE_INDEX) | (real.ravel() & options.predict))
    with options.autocast():
        if options.noise or (options.recompute and model.get_input_embeddings().weight.stop_gradient):
            embedded = model.get_input_embeddings()(inputs.pop("input_ids"))
            inputs["inputs_embeds"] = (
                _noisy(embedded, real.sum(1)[:, None, None], options.noise) if options.noise else embedded
            )
            inputs["inputs_embeds"].stop_gradient = False  # PaddleNLP recomputes only what has a gradient
        logits = logits_of(model(**inputs))
    padding = Totals(padded_tokens=int((~real).sum()))
    if options.scale is not None and unsupported_reason(model) is None:
        with suppress(NotPackable):
            padding += _work(LlamaLayers(model), unpad(batch), options)
    totals, best = loss_from_logits(logits, labels, wanted, options)
    return padding + totals, best[real.ravel()[wanted]]


def run(model: Any, batch: Mapping[str, Any], options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    """The batch's sums and predictions, on the path that `options` names if the batch can take it."""
    if options.fast:
        try:
            return run_fast(model, batch, options)
        except NotPackable as reason:
            notice(f"Batches with {reason} take the stock path.")
    return run_stock(model, batch, options)
