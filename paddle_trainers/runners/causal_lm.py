"""The two ways to run a causal language model on a batch. Both give the same sums and the same gradients.

With `options.predict`, both also return the most likely token at each position that is not padding.
"""

import numpy as np

from paddle_trainers.adapters.wrappers import has_prefix
from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Batch, as_array, real_positions
from paddle_trainers.data.batching.unpadded import NotPackable, UnpaddedBatch, unpad
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.operands import Spans
from paddle_trainers.kernels.projection import token_flops
from paddle_trainers.runners.choice import choose_path
from paddle_trainers.runners.fast_model import FastLanguageModel
from paddle_trainers.runners.neftune import add_noise, embed_with_noise
from paddle_trainers.runners.options import ForwardOptions, causal_lm_group_tokens
from paddle_trainers.runners.sharded import sharded_loss
from paddle_trainers.runners.stock import attention_inputs, logits_of
from paddle_trainers.runners.token_loss import combine, loss_from_hidden, loss_from_logits
from paddle_trainers.totals import Totals


def run(model: paddle.nn.Layer, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    """The batch's sums and predictions, on the path that `options` names if the batch can take it."""
    if options.fast:
        try:
            return run_fast(model, batch, options)
        except NotPackable as reason:
            notice(f"Batches with {reason} take the stock path.")
    return run_stock(model, batch, options)


def run_fast(model: paddle.nn.Layer, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    """Without the padding, through the kernels. May raise NotPackable."""
    rows = unpad(batch)
    fast_model = FastLanguageModel.of(model, options.dtype)
    groups = rows.groups(group_limit(fast_model, options))
    totals, predictions = combine([_run_group(fast_model, group, options) for group in groups])
    if options.scale is not None:
        totals += Totals(flops=_training_flops(fast_model, rows))
    return totals, predictions


def group_limit(model: FastLanguageModel, options: ForwardOptions) -> int | None:
    """The most tokens that run at once."""
    spec = model.decoder.spec
    if not spec.embedding.tokens.place.is_cpu_place():
        return None
    output = spec.blocks[0].mlp.output
    ranks = options.sequence_group.size if options.sequence_group else 1
    return ranks * causal_lm_group_tokens(output.out_features, frozen=output.weight.stop_gradient)


def _run_group(model: FastLanguageModel, rows: UnpaddedBatch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    wanted = np.flatnonzero((rows.labels != IGNORE_INDEX) | options.predict)
    if not len(wanted):
        return Totals(), wanted
    options.clock.switch("forward")
    if options.sequence_group:
        return sharded_loss(model, rows, options, options.sequence_group)
    with options.autocast():
        x = embed_with_noise(model.decoder, rows, options.noise)
        hidden = model.decoder.forward(
            x, rows.positions, Spans(rows.lengths), wanted=wanted, recompute=options.recompute
        )
    return loss_from_hidden(model, hidden, rows.labels[wanted], options)


def _training_flops(model: FastLanguageModel, rows: UnpaddedBatch) -> int:
    supervised = int((rows.labels != IGNORE_INDEX).sum())
    return model.decoder.training_flops(rows.lengths) + token_flops([model.head.projection]) * supervised


def run_stock(model: paddle.nn.Layer, batch: Batch, options: ForwardOptions) -> tuple[Totals, np.ndarray]:
    """Through the model's own `forward`."""
    with attention_inputs(model, batch, options.dtype) as inputs:
        return _run_stock(model, batch, inputs, options)


def stock_logits(
    model: paddle.nn.Layer, batch: Batch, inputs: dict[str, paddle.Tensor], options: ForwardOptions
) -> paddle.Tensor:
    """`inputs` are the batch's `attention_inputs`."""
    del inputs["labels"]
    recomputes = options.recompute and not has_prefix(model)  # a prefix has a gradient, and its model takes only ids
    with options.autocast():
        if options.noise or (recomputes and model.get_input_embeddings().weight.stop_gradient):
            embedded = model.get_input_embeddings()(inputs.pop("input_ids"))
            if options.noise:
                embedded = add_noise(embedded, real_positions(batch).sum(axis=1)[:, None, None], options.noise)
            embedded.stop_gradient = False  # PaddleNLP recomputes only what has a gradient
            inputs["inputs_embeds"] = embedded
        return logits_of(model(**inputs))


def _run_stock(
    model: paddle.nn.Layer, batch: Batch, inputs: dict[str, paddle.Tensor], options: ForwardOptions
) -> tuple[Totals, np.ndarray]:
    real = real_positions(batch)
    labels = as_array(batch["labels"]).astype(np.int64).ravel()
    wanted = np.flatnonzero((labels != IGNORE_INDEX) | (real.ravel() & options.predict))
    logits = stock_logits(model, batch, inputs, options)
    work = Totals(padded_tokens=int((~real).sum()))
    if options.scale is not None:
        work += Totals(flops=stock_training_flops(model, batch))
    totals, predictions = loss_from_logits(logits, labels, wanted, options)
    if options.read_likeliest:
        predictions = predictions[real.ravel()[wanted]]
    return work + totals, predictions


def stock_training_flops(model: paddle.nn.Layer, batch: Batch) -> int:
    """Counted as on the fast path. 0 for a model or a batch that could not take it."""
    if not choose_path(model).fast:
        return 0
    fast_model = FastLanguageModel.of(model)
    try:
        return _training_flops(fast_model, unpad(batch))
    except NotPackable:
        return 0
