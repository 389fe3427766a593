"""One optimizer step, from its first micro-batch to its update."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Protocol

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainerState, TrainingArguments

from paddle_trainers.checkpoint.contents import own_parameters
from paddle_trainers.config.inherited import sharding_options
from paddle_trainers.data.batching.loaders import MicroBatch
from paddle_trainers.errors import UserError
from paddle_trainers.optim import clipping
from paddle_trainers.parallel import ranks
from paddle_trainers.parallel.gradients import Float32Gradients, GradientExchange
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.sums import Sum
from paddle_trainers.tasks.base import Task
from paddle_trainers.timing import StepClock
from paddle_trainers.totals import Totals
from paddle_trainers.trainers.interruption import Interruption


class SteppedTrainer(Protocol):
    """The members of a trainer that a step uses."""

    args: TrainingArguments
    state: TrainerState
    task: Task
    model: paddle.nn.Layer
    model_wrapped: paddle.nn.Layer
    optimizer: paddle.optimizer.Optimizer
    clock: StepClock
    interruption: Interruption
    do_grad_scaling: bool
    scaler: paddle.amp.GradScaler

    def forward_options(self) -> ForwardOptions: ...

    def training_pipeline_step(self, model: paddle.nn.Layer, inputs: dict[str, paddle.Tensor]) -> paddle.Tensor: ...


class Steps(ABC):
    """Runs the steps of one call of `train`. Each token's loss is weighted by the whole step's supervised tokens."""

    def __init__(self, trainer: SteppedTrainer) -> None:
        self.trainer = trainer
        self.args = trainer.args
        self.totals = Totals()  # of the present or last step, over all ranks
        self.norm: float | None = None  # of its gradient, unless that overflowed
        self._own_sums = Totals()
        self._loss_scale: float | None = None

    def run(self, batch: MicroBatch) -> None:
        if batch.index == 0:
            self._begin(batch)
        self.trainer.clock.switch("forward")
        self._own_sums += self._run_batch(batch, is_last=batch.index == len(batch.step) - 1)

    @abstractmethod
    def _run_batch(self, batch: MicroBatch, is_last: bool) -> Totals:
        """Adds up its gradient, and returns its sums."""

    def before_update(self) -> None:
        """Called once the gradients are final."""
        self._read_sums()

    def after_update(self) -> None:
        self._loss_scale = None

    def loss_scale(self) -> float:
        """The factor by which fp16 training multiplies this step's loss."""
        if self._loss_scale is None:
            trainer = self.trainer
            self._loss_scale = float(trainer.scaler.scale(paddle.ones([1]))) if trainer.do_grad_scaling else 1.0
        return self._loss_scale

    def own_parameters(self) -> list[paddle.Tensor]:
        """Those that this rank updates."""
        return own_parameters(self.trainer.optimizer)

    def _begin(self, batch: MicroBatch) -> None:
        trainer = self.trainer
        if not trainer.model.training:
            trainer.model.train()
        batches = [each for each in batch.step if each]
        trainer.task.begin_step(batches)
        self._own_sums = Totals()
        self.norm = None
        counts = sum(map(trainer.task.count, batches), Totals())
        self.totals, _ = self._over_ranks(counts)

    def _read_sums(self, *others: Sum) -> list[float]:
        """Completes `totals`, and returns `others` added up over the ranks. This is the step's one wait for them."""
        interruption = self.trainer.interruption
        sums, values = self._over_ranks(self._own_sums, *others, *interruption.votes())
        self.trainer.clock.switch("optimizer")
        interruption.agree(values[len(others) :])
        self.totals += sums
        self._require_finite("loss", self.totals.objective)
        return values[: len(others)]

    def _options(self, scale: float) -> ForwardOptions:
        trainer = self.trainer
        return replace(trainer.forward_options(), scale=scale, recompute=self.args.recompute, clock=trainer.clock)

    def _token_weight(self) -> float:
        """Ranks average their gradients, hence the factor."""
        return self.args.dataset_world_size / self.totals.supervised if self.totals.supervised else 0.0

    def _over_ranks(self, totals: Totals, *others: Sum) -> tuple[Totals, list[float]]:
        """Adds up both over the ranks, with one read from the device."""
        if self.args.world_size > 1:
            self.trainer.clock.switch("communication")
        names = self.trainer.task.extra_sums
        values = ranks.add_up([*others, *(totals.extra.get(name, 0) for name in names), *totals.values()])
        copies = self.args.world_size // self.args.dataset_world_size  # ranks that read the same rows
        summed = [value / copies if copies > 1 else value for value in values[len(others) :]]
        return Totals.of(summed[len(names) :], dict(zip(names, summed, strict=False))), values[: len(others)]

    def _note_norm(self, norm: float) -> None:
        if self.trainer.do_grad_scaling and not math.isfinite(norm):
            return  # the scaler skips this step, and tries a lower scale
        self._require_finite("gradient norm", norm)
        self.norm = norm

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"The {what} of step {self.trainer.state.global_step + 1} is {value}. The run stops without saving it. "
                "Lower learning_rate, or check the data and the precision."
            )


class WholeModelSteps(Steps):
    """Where every rank has all the weights: on one device, with data parallelism, and with sharding stages 1 and 2."""

    def __init__(self, trainer: SteppedTrainer) -> None:
        super().__init__(trainer)
        args = self.args
        trained = own_parameters(trainer.optimizer)
        self.clip = clipping.use_norm_clip(trainer.optimizer)
        self.float32_gradients = Float32Gradients(trained) if args.amp_master_grad else None
        self.is_sharded = args.sharding_parallel_degree > 1
        self.shards_gradients = "stage2" in sharding_options(args)
        self.exchange: GradientExchange | None = None
        if args.world_size > 1:
            paddle.distributed.parallel.sync_params_buffers(trainer.model)
            self.exchange = self._make_exchange(trained)

    def _make_exchange(self, trained: Sequence[paddle.Tensor]) -> GradientExchange:
        shards = None
        copies = None
        if self.is_sharded:
            groups = paddle.distributed.fleet.get_hybrid_communicate_group()
            shards = groups.get_sharding_parallel_group()
            copies = groups.get_data_parallel_group() if self.args.data_parallel_degree > 1 else None
        return GradientExchange(trained, shards, copies, float32=self.args.amp_master_grad)

    def own_parameters(self) -> list[paddle.Tensor]:
        return self.exchange.own_parameters() if self.exchange and self.is_sharded else super().own_parameters()

    def _run_batch(self, batch: MicroBatch, is_last: bool) -> Totals:
        task = self.trainer.task
        options = self._options(self.loss_scale() * self._token_weight())
        with self._exchanging(options, is_last):
            has_work = self.totals.supervised and (batch or task.runs_empty_batches)
            sums = task.run_batch(batch, options) if has_work else Totals()
            if self.exchange is not None:
                self.trainer.clock.switch("communication")
        if self.exchange is not None and is_last:
            self.exchange.finish()
        return sums

    def _exchanging(self, options: ForwardOptions, is_last: bool) -> AbstractContextManager[None]:
        """Stage 2 sends after each micro-batch, so that no rank keeps the gradients that it does not own."""
        if self.exchange is None or not (is_last or self.shards_gradients):
            return nullcontext()
        # On a CPU there is nothing to gain: the cores that would send are those that compute.
        talks_to_ranks = self.trainer.task.runs_empty_batches or options.sequence_group is not None
        return self.exchange.sending(overlap=not talks_to_ranks and paddle.get_device() != "cpu")

    def _share_of_squared_norm(self) -> Sum:
        copies = self.args.data_parallel_degree if self.is_sharded else self.args.world_size
        gradients = clipping.clipped_gradients(self.own_parameters())
        return clipping.sum_of_squares([gradient for _, gradient in gradients]) / copies

    def before_update(self) -> None:
        exchange = self.exchange
        squares, late = self._read_sums(self._share_of_squared_norm(), float(bool(exchange and exchange.has_late())))
        if exchange and late:
            exchange.add_late()
            (squares,) = ranks.add_up([self._share_of_squared_norm()])
        norm = math.sqrt(squares) / self.loss_scale()
        self._note_norm(norm)
        if self.clip is not None:
            self.clip.known_norm = norm
        if self.norm is None and self.exchange and self.is_sharded:
            self.exchange.report_overflow()

    def after_update(self) -> None:
        super().after_update()
        if self.exchange and self.is_sharded:
            self.trainer.clock.switch("communication")
            self.exchange.share_weights()
