"""The choice between the fast path and the model's own `forward`, for trainers, generation and `doctor`."""

from dataclasses import dataclass

from paddle_trainers.framework import paddle
from paddle_trainers.runners import labelled, llama_layers, seq2seq_layers
from paddle_trainers.runners.task_model import TaskModel


@dataclass(frozen=True)
class ExecutionPath:
    stock_reason: str | None = None  # why the model's own `forward` runs; None on the fast path

    @property
    def fast(self) -> bool:
        return self.stock_reason is None


def choose_path(model: paddle.nn.Layer, *, fast_path: bool = True, stock_reason: str | None = None) -> ExecutionPath:
    """Looks at the model as it is now. `stock_reason` is the caller's own reason against the fast path, if any."""
    if not fast_path:
        return ExecutionPath("fast_path is false")
    if stock_reason:
        return ExecutionPath(stock_reason)
    if isinstance(model, TaskModel):
        return ExecutionPath(labelled.unsupported_reason(model))
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return ExecutionPath(seq2seq_layers.unsupported_reason(model))
    return ExecutionPath(llama_layers.unsupported_reason(model))
