"""The loss over the vocabulary. The fast path takes it in chunks of tokens, so that few logits exist at once."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from paddle_trainers import sums
from paddle_trainers.data.batching.batches import IGNORE_INDEX
from paddle_trainers.framework import paddle
from paddle_trainers.kernels import reference
from paddle_trainers.kernels.operands import TokenLosses
from paddle_trainers.runners.fast_model import FastLanguageModel
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.totals import Totals

Tensor: TypeAlias = paddle.Tensor
Result = TypeVar("Result")

# How many logits exist at once.
CPU_LOGITS = 2**24
GPU_LOGITS = 2**27


class _KnownGradient(paddle.autograd.PyLayer):
    """A number whose gradient with respect to x is given. `backward(x, gradient)` would copy that first."""

    @staticmethod
    def forward(ctx: paddle.autograd.PyLayerContext, x: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        ctx.gradient = gradient
        return paddle.zeros([])

    @staticmethod
    def backward(ctx: paddle.autograd.PyLayerContext, _: Tensor) -> Tensor:
        return ctx.gradient()


def backward_from_logits(logits: Tensor, gradient: Tensor) -> None:
    paddle.autograd.backward(_KnownGradient.apply(logits, lambda: gradient))


def logit_chunks(model: FastLanguageModel, hidden: Tensor, labels: np.ndarray) -> list[np.ndarray]:
    """The labels, in chunks whose logits may exist at once."""
    limit = CPU_LOGITS if hidden.place.is_cpu_place() else GPU_LOGITS
    chunk_count = min(len(labels), math.ceil(len(labels) * model.head.projection.out_features / limit))
    return np.array_split(labels, chunk_count)


def run_in_chunks(
    hidden: Tensor,
    label_chunks: Sequence[np.ndarray],
    chunk_loss: Callable[[Tensor, np.ndarray], Result],
    *,
    backward: bool,
) -> list[Result]:
    """Calls `chunk_loss(states, labels)` on each chunk of the tokens, and returns the results.

    `hidden` has a row for each label. With `backward`, `chunk_loss` must run its own backward pass, which stops at the
    states that it was given. Their gradients then go through the layers that made `hidden`, in one pass.
    """
    results = []
    gradients = []
    start = 0
    for labels in label_chunks:
        states = hidden.detach()[start : start + len(labels)].clone()
        states.stop_gradient = not backward
        results.append(chunk_loss(states, labels))
        gradients.append(states.grad)
        start += len(labels)
    if backward and not hidden.stop_gradient:
        paddle.autograd.backward(hidden, paddle.concat(gradients))
    return results


def _results(
    losses: TokenLosses, labels: np.ndarray, classes: Tensor, options: ForwardOptions
) -> tuple[Totals, np.ndarray]:
    """The sums over the tokens that have a label, and the likeliest tokens. `classes` are the labels on the device."""
    labelled = np.flatnonzero(labels != IGNORE_INDEX)
    columns = [losses.objective, losses.nll, losses.best == classes]
    if len(labelled) < len(labels):
        index = paddle.to_tensor(labelled)
        columns = [paddle.gather(column.detach().astype("float32"), index) for column in columns]
    objective, nll, correct = map(sums.total, columns)
    likeliest = losses.best.numpy() if options.read_likeliest else labels[:0]
    return Totals(objective=objective, nll=nll, judged=len(labelled), correct=correct), likeliest


def loss_from_hidden(
    model: FastLanguageModel, hidden: Tensor, labels: np.ndarray, options: ForwardOptions
) -> tuple[Totals, np.ndarray]:
    """The fast path's summed cross-entropy and most likely tokens. Runs the backward pass if `options` ask for it."""
    ops = model.decoder.ops

    def chunk_loss(states: Tensor, targets: np.ndarray) -> tuple[Totals, np.ndarray]:
        options.clock.switch("forward")
        with options.autocast():
            logits = model.uncapped_logits(states)
        classes = paddle.to_tensor(targets.clip(0))
        losses = ops.cross_entropy(logits, classes, options.smoothing, options.scale, model.head.cap)
        if options.scale is not None:
            options.clock.switch("backward")
            backward_from_logits(logits, losses.gradient)
        return _results(losses, targets, classes, options)

    label_chunks = logit_chunks(model, hidden, labels)
    return combine(run_in_chunks(hidden, label_chunks, chunk_loss, backward=options.scale is not None))


def loss_from_logits(
    logits: Tensor, labels: np.ndarray, wanted: np.ndarray, options: ForwardOptions
) -> tuple[Totals, np.ndarray]:
    """The same for the stock path, from the logits of a whole padded batch, at the `wanted` flat positions."""
    if not len(wanted):
        return Totals(), wanted
    logits = paddle.gather(logits.reshape([-1, logits.shape[-1]]), paddle.to_tensor(wanted))
    classes = paddle.to_tensor(labels[wanted].clip(0))
    losses = reference.token_losses(logits, classes, options.smoothing)
    if options.scale is not None:
        options.clock.switch("backward")
        (losses.objective.sum() * options.scale).backward()
    return _results(losses, labels[wanted], classes, options)


def combine(results: Sequence[tuple[Totals, np.ndarray]]) -> tuple[Totals, np.ndarray]:
    """Adds up the sums of consecutive parts of a batch, and joins their predictions."""
    if not results:
        return Totals(), np.zeros(0, np.int64)
    totals = sum((part for part, _ in results), Totals())
    predictions = np.concatenate([part for _, part in results])
    return totals, predictions
