"""The choice between the fast path and the model's own `forward`, which every job's trainer makes the same way."""

from typing import Any

from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.console import say
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.parallel.sequence import sequence_parallel_group
from paddle_trainers.trainers.base import BaseTrainer


class TwoPathTrainer(BaseTrainer):
    """A subclass supplies `unsupported_reason`. `team` is this rank's under sequence parallelism."""

    trains_adapters = False

    def __init__(self, **trainer_kwargs: Any) -> None:
        super().__init__(**trainer_kwargs)
        self.sequence_group, self._announced = sequence_parallel_group(self.args), False

    def unsupported_reason(self) -> str | None:
        """What keeps this model and this loss off the fast path."""
        raise NotImplementedError

    def why_stock_path(self) -> str | None:
        """None if the fast path runs."""
        return self.model_parallel or self.unsupported_reason() if self.settings.fast_path else "fast_path is false"

    def _choose_path(self) -> None:
        """Looks at the model as it is now, and says once what runs."""
        reason = self.why_stock_path()
        if reason and self.sequence_group:
            raise UserError(f"sequence_parallel_size needs the fast path, and {reason}. Remove it.")
        self._fast = reason is None
        if self._announced:
            return
        self._announced = True
        place = f"{self.threads} CPU thread(s)" if paddle.get_device() == "cpu" else paddle.get_device()
        if reason:
            say(f"Running the stock path on {place}: {reason}.")
            return
        split = f" Each sequence is split over {self.sequence_group.size} ranks." if self.sequence_group else ""
        fused = len(kernels_for(self._dtype() or "float32").fused)
        say(f"Running the fast path on {place}, with {fused} fused operations.{split}")

    def train(self, *arguments: Any, **named: Any) -> Any:
        if adapters_of(self.model) is not None and not self.trains_adapters:
            raise UserError("The model has named adapters. Train it with AdapterTrainer or Seq2SeqAdapterTrainer.")
        self._choose_path()
        return super().train(*arguments, **named)

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        self._choose_path()
        return super().evaluation_loop(*arguments, **named)

    def _dtype(self) -> str | None:
        return self.amp_dtype if self.enable_autocast_context_manager else None
