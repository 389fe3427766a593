"""Chooses an export's precision, and measures what rounding the weights to it does to the model.

Tuning changes most weights by less than one step of bfloat16, so rounding can bury it or undo it. The yardstick is
therefore the tuning itself: how far rounding moves the logits, beside how far the tuning moved them from the base's.

One model is in memory at a time. The weights are rounded in place, and loaded anew if that cost too much.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from paddle_trainers.checkpoint.export.probe import logit_gap, probe_logits, probe_rows, undone_share
from paddle_trainers.checkpoint.export.source import ExportSource
from paddle_trainers.checkpoint.loading import load_model
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.config import declared_dtype, read_model_config
from paddle_trainers.models.tensors import editing, unique_weights
from paddle_trainers.parallel.process import release_freed_memory, use_threads

# From a weight's name, its values and a dtype, to the values that a format would hold.
Rounding: TypeAlias = Callable[[str, np.ndarray, str], np.ndarray]

FLOAT32 = "float32"
HARMLESS_SHARE = 0.1  # of the tuning's effect


@dataclass(frozen=True)
class Precision:
    """`undone_share` is how much of the tuning's effect the rounding takes back. The rest is as in `ExportResult`."""

    dtype: str = FLOAT32
    logit_gap: float = 0.0
    tuning_effect: float | None = None
    undone_share: float = 0.0
    fallback_reason: str | None = None


class _Overflow(UserError):
    """A weight is too large for the dtype."""


def rounded_model(source: ExportSource, dtype: str | None, rounding: Rounding) -> tuple[paddle.nn.Layer, Precision]:
    """The merged model in float32, with the values that it has in `dtype`, or in the precision chosen for it."""
    if dtype is None:
        return _in_default_precision(source, rounding)
    model, precision = _measured(source, dtype, rounding)
    if precision.undone_share > HARMLESS_SHARE:
        notice(
            f"Rounding to {dtype} undoes about {precision.undone_share:.0%} of what the tuning did to the logits. "
            "A finer dtype keeps more of it."
        )
    return model, precision


def _in_default_precision(source: ExportSource, rounding: Rounding) -> tuple[paddle.nn.Layer, Precision]:
    dtype = _base_dtype(source)
    if dtype is None:
        return _in_float32(source, "The base model is not on this machine, so its precision is not known.")
    try:
        model, precision = _measured(source, dtype, rounding)
    except _Overflow:
        reason = f"A weight is too large for {dtype}."
    else:
        if precision.logit_gap <= HARMLESS_SHARE * (precision.tuning_effect or 0):
            return model, precision
        reason = _cost(precision)
        del model
    return _in_float32(source, reason)


def _in_float32(source: ExportSource, reason: str) -> tuple[paddle.nn.Layer, Precision]:
    release_freed_memory()
    return source.merged_model(), Precision(fallback_reason=reason)


def _base_dtype(source: ExportSource) -> str | None:
    """A model that has no base, or that was saved in half precision, stands for itself."""
    if source.stored_dtype != FLOAT32:
        return source.stored_dtype
    folder = source.base_folder if source.base_name else source.folder
    if folder is None:
        return None
    dtype = declared_dtype(folder)
    return dtype if dtype in ("float16", "bfloat16") else FLOAT32


def _cost(precision: Precision) -> str:
    rounding = f"Rounding to {precision.dtype} moves the logits by {precision.logit_gap:.2g}"
    if precision.tuning_effect is None:
        return f"{rounding}, and there are no logits of a base model to weigh that against."
    return f"{rounding}, and the tuning moved them by only {precision.tuning_effect:.2g}."


def _measured(source: ExportSource, dtype: str, rounding: Rounding) -> tuple[paddle.nn.Layer, Precision]:
    if dtype == FLOAT32:
        return source.merged_model(), Precision()
    use_threads()
    rows = probe_rows(source.tokenizer, read_model_config(source.base_folder) if source.base_folder else source.config)
    untuned = _base_logits(source, rows)
    model = source.merged_model()
    tuned = probe_logits(model, rows)
    _round_weights(model, dtype, rounding)
    rounded = probe_logits(model, rows)
    gap = logit_gap(rounded, tuned)
    if untuned is None:
        return model, Precision(dtype, gap)
    return model, Precision(dtype, gap, logit_gap(tuned, untuned), undone_share(untuned, tuned, rounded))


def _base_logits(source: ExportSource, rows: list[list[int]]) -> np.ndarray | None:
    """None if the base lacks the head that was trained, or if its folder now holds other weights."""
    if source.is_task_model or source.base_folder is None:
        return None
    base = load_model(source.base_folder, frozen=True)
    recorded = source.manifest.get("run", {}).get("model_starting_weights")
    logits = probe_logits(base, rows) if recorded in (None, base.base_digest) else None
    del base
    release_freed_memory()
    return logits


def _round_weights(model: paddle.nn.Layer, dtype: str, rounding: Rounding) -> None:
    for name, tensor in unique_weights(model).items():
        if not tensor.is_floating_point():
            continue
        with editing(tensor) as array, np.errstate(over="ignore", invalid="ignore"):
            array[...] = rounding(name, array, dtype)
            if not np.isfinite(array).all():
                raise _Overflow(f"{name} has values that are too large for {dtype}. Choose the dtype float32.")
