"""The one training loop: PaddleNLP's, fed whole planned steps, and counted in sums.

A job subclasses BaseTrainer and supplies `count`, `run_batch` and `prediction_step`.
"""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from paddlenlp.trainer.trainer_utils import TrainOutput

from paddle_trainers.callbacks.benchmark import BenchmarkCallback
from paddle_trainers.callbacks.progress import TerminalProgress
from paddle_trainers.callbacks.reporters import check_reporters, patch_reporter
from paddle_trainers.callbacks.run_log import RunLog
from paddle_trainers.callbacks.uploader import UploaderCallback
from paddle_trainers.checkpoint import contents, folder, manifest
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.console import notice, say
from paddle_trainers.data.batching.loaders import MicroBatch, PlannedSteps, StreamSteps, is_stream
from paddle_trainers.data.batching.plan import Plan
from paddle_trainers.errors import UserError
from paddle_trainers.models.norms import patch_layer_norms
from paddle_trainers.optim import factory
from paddle_trainers.optim.adamw import FusedAdamW, gradient_norm
from paddle_trainers.parallel import process, ranks
from paddle_trainers.totals import Totals
from paddle_trainers.trainers import selection
from paddle_trainers.trainers.evaluating import EvaluatingTrainer
from paddle_trainers.trainers.inherited import check_inherited, fall_back_on_cpu, on_cpu
from paddle_trainers.trainers.interruption import Interruption, exit_for
from paddle_trainers.trainers.persistence import Progress, unless_model_parallel


class _BeforeUpdate(TrainerCallback):
    """The loop has no method to override between its exchange of gradients and the optimizer's step."""

    def __init__(self, trainer: "BaseTrainer") -> None:
        self.trainer = trainer

    def on_optimizer_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer.before_update()


class BaseTrainer(EvaluatingTrainer):
    """Takes the arguments of PaddleNLP's Trainer."""

    optimizer: Any
    lr_scheduler: Any
    control: Any
    default_decay_ratio = 0.0
    runs_empty_batches = False  # whether `run_batch` talks to other ranks, so that one without rows must call it too
    reads_label_names = False
    step_extras: Mapping[str, float] = {}  # more of the last step's figures, to log

    def __init__(self, model: Any = None, criterion: Any = None, args: Any = None, *rest: Any, **named: Any) -> None:
        from paddlenlp.trainer import TrainingArguments

        if model is None:
            raise UserError(f"{type(self).__name__} needs a model. Pass model=load_model(name).")
        args = args or TrainingArguments(output_dir="tmp_trainer")
        self.settings = TrainerSettings.of(args)
        check_inherited(args)
        if args.label_names not in (None, ["labels"]) and not self.reads_label_names:
            raise UserError(f"label_names is for models with heads, and {type(self).__name__} reads labels. Remove it.")
        check_reporters(args.report_to)
        fall_back_on_cpu(args)
        if on_cpu() and any(p.dtype in (paddle.float16, paddle.bfloat16) for p in model.parameters()):
            raise UserError('The model is in half precision, which a CPU cannot run. Load it with dtype="float32".')
        if args.greater_is_better and args.metric_for_best_model.endswith("ppl"):
            notice("A lower perplexity is taken as better, whatever greater_is_better says.")
            args.greater_is_better = False
        args.unified_checkpoint = args.unified_checkpoint and bool(model_parallel_mode(args))
        patch_layer_norms(model)
        self.threads = process.use_threads(self.settings.threads)
        self.progress, self._interruption, self._quiet = Progress(), Interruption(), bool(args.disable_tqdm)
        self.last_evaluation: tuple[int, dict[str, float]] | None = None
        super().__init__(model, criterion, args, *rest, **named)
        self._add_own_callbacks()

    def _add_own_callbacks(self) -> None:
        callbacks = self.callback_handler.callbacks
        callbacks[:] = [patch_reporter(c) for c in callbacks if not isinstance(c, PrinterCallback | ProgressCallback)]
        given = [callback for callback in callbacks if isinstance(callback, BenchmarkCallback)]
        self.benchmark = given[0] if given else BenchmarkCallback(profiler_options=self.settings.profiler_options)
        self.benchmark.attach(self)
        self.clock, self.run_log = self.benchmark.clock, RunLog(self.output_dir / "metrics.jsonl")
        # First, so that the reporters find the speed in each log.
        callbacks[:] = [self.benchmark, *(callback for callback in callbacks if callback is not self.benchmark)]
        callbacks += [_BeforeUpdate(self), self.run_log, TerminalProgress(self._quiet)]
        if self.settings.early_stopping_patience:
            callbacks.append(selection.Patience(self.settings.early_stopping_patience))

    def print_config(self, args: Any = None, key: str = "") -> None:
        """The settings are in training_args.json and benchmark.json; they are printed only when asked for."""
        if args is not None:
            super().print_config(args, key)

    # What a job supplies

    def run_batch(self, batch: Mapping[str, Any], scale: float) -> Totals:
        """Adds up the gradient of `scale` x the batch's summed objective, and returns the other sums."""
        raise NotImplementedError

    # Setting up a run

    def _usable(self, dataset: Any, purpose: str) -> Any:
        if dataset is None:
            raise UserError(f"There is no data for {purpose}. Pass it to the trainer.")
        is_table = type(dataset).__module__ == "datasets.arrow_dataset"
        return self._remove_unused_columns(dataset, description=purpose) if is_table else dataset

    def make_plan(self) -> Plan:
        args = self.args
        # PaddleNLP's parallel code needs every micro-batch full.
        drop_last = args.dataloader_drop_last or bool(self.model_parallel)
        sizes = args.per_device_train_batch_size, args.gradient_accumulation_steps
        return Plan(
            *sizes, args.dataset_world_size, args.dataset_rank, args.seed, drop_last, self.settings.sortish_sampler
        )

    def get_train_dataloader(self) -> StreamSteps:
        dataset, plan = self._usable(self.train_dataset, "training"), self.make_plan()
        hooks = (lambda: self.state.global_step, self.clock.restart)
        if is_stream(dataset):
            return StreamSteps(dataset, self.data_collator, plan, *hooks)
        steps = plan.steps_per_epoch(len(dataset))
        if not steps or (self.args.max_steps <= 0 and steps * self.args.num_train_epochs < 1):
            raise UserError(
                f"{len(dataset)} training rows at {plan.rows_per_step} a step make no step. Lower the batch size, or "
                "raise num_train_epochs."
            )
        return PlannedSteps(dataset, self.data_collator, plan, *hooks, self.args.dataloader_num_workers)

    def create_scheduler(self, num_training_steps: int) -> Any:
        settings, given = self.settings, getattr(self.optimizer, "_learning_rate", None)
        if self.lr_scheduler is None and given is not None:  # an optimizer was passed in, with its own rate
            is_schedule = isinstance(given, paddle.optimizer.lr.LRScheduler)
            self.lr_scheduler = given if is_schedule else paddle.optimizer.lr.LambdaDecay(given, lambda step: 1.0)
        if self.lr_scheduler is None:
            ratio = self.default_decay_ratio if settings.lr_decay_ratio is None else settings.lr_decay_ratio
            steps = settings.decay_steps or num_training_steps
            self.lr_scheduler = factory.schedule_for(self.args, settings.lr_scheduler, steps, ratio)
            self.owns_scheduler = True
        elif not self.owns_scheduler:
            notice("The learning rate follows the scheduler or optimizer that was passed in, not the arguments.")
        return self.lr_scheduler

    def create_optimizer(self, lr_scheduler: Any = None) -> Any:
        if self.optimizer is not None or self.optimizer_grouped_parameters is not None:
            return super().create_optimizer(lr_scheduler)
        schedule, decays = self.lr_scheduler if lr_scheduler is None else lr_scheduler, factory.decay_rule(self.model)
        self.optimizer = factory.make_optimizer(
            self.model, self.args, schedule, adafactor=self.settings.adafactor, decays=decays
        )
        return self.optimizer

    @unless_model_parallel
    def _wrap_model(self, model: Any, training: bool = True) -> Any:
        if self.args.world_size == 1 or self.args.use_hybrid_parallel:
            return super()._wrap_model(model, training)
        # No DataParallel: gradients are exchanged once a step, however the model is run.
        paddle.distributed.parallel.sync_params_buffers(model)
        return model

    def train(self, resume_from_checkpoint: Any = None, ignore_keys_for_eval: Any = None) -> TrainOutput:
        """`resume_from_checkpoint` is a checkpoint's folder, or True for the newest in output_dir if there is one."""
        with folder.exclusive(self.output_dir), self._interruption.listening():
            if self.args.world_size > 1 and self.args.save_strategy.value != "no" and not self.model_parallel:
                folder.require_shared(self.output_dir)
            self._resumed = self.find_checkpoint(resume_from_checkpoint or self.args.resume_from_checkpoint)
            if self._resumed is None and not self.settings.benchmark:
                ranks.on_first_rank(self.clear_old_checkpoints)
            self.progress = self.read_progress(self._resumed)
            self.run_log.keep(self.progress.log_lines)
            self.last_evaluation, self._saved_step = None, -1
            result = super().train(self._resumed, ignore_keys_for_eval)
        return TrainOutput(result.global_step, result.metrics["train_loss"], result.metrics)

    def _inner_training_loop(
        self, args: Any, model: Any, loader: Any, length: Any, max_steps: int, epochs: int, *rest: Any
    ) -> TrainOutput:
        self._first_step = self.saved_step(self._resumed)
        self._first_rows, self._started = self.progress.whole.rows, time.perf_counter()
        if self._first_step >= max_steps or self.progress.stopped_early:
            epochs = 0  # or the loop would take one more step
        if self.settings.eval_on_start and not self._resumed:
            self._evaluate_all(None)
        self._handled_step = self._first_step
        # On resuming, the loop would draw a bar even in a log.
        disable_tqdm, args.disable_tqdm = args.disable_tqdm, True
        try:
            return super()._inner_training_loop(args, model, loader, length, max_steps, epochs, *rest)
        finally:
            args.disable_tqdm = disable_tqdm

    # One step

    def _over_ranks(self, totals: Totals) -> Totals:
        if self.args.world_size == 1:
            return totals
        self.clock.switch("communication")
        copies = self.args.world_size // self.args.dataset_world_size
        return Totals(*(value / copies for value in ranks.add_up(totals.values())))

    def training_step(self, model: Any, inputs: MicroBatch) -> paddle.Tensor:
        if inputs.index == 0:
            if not self.model.training:
                model.train()
            self._sums = Totals()
            self.step_totals = self._over_ranks(sum((self.count(batch) for batch in inputs.step if batch), Totals()))
        self.clock.switch("forward")
        if self.model_parallel:
            loss = Trainer.training_step(self, model, self.model_inputs(inputs))
            total = float(loss) * self.step_totals.supervised / self.args.dataset_world_size
            self._sums += Totals(objective=total, nll=total)
        elif (inputs or self.runs_empty_batches) and self.step_totals.supervised:
            # Ranks average their gradients, hence the factor.
            scale = self.loss_scale() * self.args.dataset_world_size / self.step_totals.supervised
            self._sums += self.run_batch(inputs, scale)
        if inputs.index == len(inputs.step) - 1:
            self.step_totals += self._over_ranks(self._sums)
            self._require_finite("loss", self.step_totals.objective)
            self._exchange_gradients()
        return paddle.zeros([])

    def model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch as the model's `forward` takes it."""
        return {key: paddle.to_tensor(x) if isinstance(x, np.ndarray | list) else x for key, x in batch.items()}

    def loss_scale(self) -> float:
        return float(self.scaler.scale(paddle.ones([1]))) if self.do_grad_scaling else 1.0

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"The {what} of step {self.state.global_step + 1} is {value}. The run stops without saving it. "
                "Lower learning_rate, or check the data and the precision."
            )

    def _exchange_gradients(self) -> None:
        if self.args.world_size == 1 or self.model_parallel:
            return
        trained = [parameter for parameter in self.model.parameters() if not parameter.stop_gradient]
        for parameter in trained:
            if parameter.grad is None:  # a rank with no rows must still take part
                parameter.grad = paddle.zeros_like(parameter)
        if not self.args.use_hybrid_parallel:  # with sharding the loop does it next
            ranks.average_gradients(trained)

    def before_update(self) -> None:
        """Notes the step's rate, and its gradient's norm where this rank can know it."""
        self.step_rate, self.step_norm = self.optimizer.get_lr(), None
        sharded = self.args.use_hybrid_parallel
        if self.model_parallel or (sharded and self.do_grad_scaling):
            return
        norm = gradient_norm(contents.own_parameters(self.optimizer))
        if sharded:
            norm = math.sqrt(ranks.add_up([norm**2])[0] / self.args.data_parallel_degree)
        if self.do_grad_scaling and not math.isfinite(norm):  # the scaler skips this step and tries a lower scale
            return
        self._require_finite("gradient norm", norm)
        self.step_norm = norm / self.loss_scale()
        if isinstance(self.optimizer, FusedAdamW):
            self.optimizer.known_norm = norm

    # Between steps

    def _maybe_log_save_evaluate(self, tr_loss: Any, model: Any, epoch: int, ignore_keys: Any, **kwargs: Any) -> None:
        """The loop calls this after each step, and again at an epoch's end."""
        args, control, step = self.args, self.control, self.state.global_step
        if step != self._handled_step:
            self._handled_step = step
            self._close_step()
        if control.should_log and self.progress.unlogged.supervised:
            window, self.progress.unlogged = self.progress.unlogged, Totals()
            logs = {"loss": window.loss, **self.perplexity_of(window), **window.accuracy(), **self.step_extras}
            self.log(
                {**logs, "learning_rate": self.step_rate, "grad_norm": self.step_norm, "global_step": step}, **kwargs
            )
        metrics = None
        if control.should_evaluate and (self.last_evaluation is None or self.last_evaluation[0] != step):
            metrics = self._evaluate_all(ignore_keys)
            self._note_best(metrics)
        signal = max(ranks.gather(self._interruption.signal))
        if (control.should_save or (signal and not self.settings.benchmark)) and self._saved_step != step:
            self.progress.log_lines, self._saved_step = self.run_log.lines, step
            self.progress.stopped_early = control.should_training_stop and step < self.state.max_steps
            self._save_checkpoint(model, metrics=metrics)
            self.control = control = self.callback_handler.on_save(args, self.state, control)
        control.should_log = control.should_evaluate = control.should_save = False
        if signal:
            saved = self.how_to_resume() if self._saved_step == step else ""
            say(f"Interrupted after step {step}.{saved}")
            raise exit_for(signal)
        if not self.model_parallel:  # as the loop ends it must see no best checkpoint, or it would look for a pickle
            best = None if control.should_training_stop else self.best_checkpoint(self._resumed)
            self.state.best_model_checkpoint = best and str(best)

    def _close_step(self) -> None:
        args, control, state = self.args, self.control, self.state
        if not self.step_totals.supervised:
            notice("Some steps have no supervised token, since all their labels are -100. They add no gradient.")
        self.progress.whole += self.step_totals
        self.progress.unlogged += self.step_totals
        # What is due at an epoch's end is done with its last step, so that no checkpoint can fall between the two.
        if control.should_training_stop or control.should_epoch_stop or float(state.epoch).is_integer():
            control.should_log |= args.logging_strategy.value == "epoch"
            control.should_evaluate |= args.evaluation_strategy.value == "epoch"
            control.should_save |= args.save_strategy.value == "epoch"
        if control.should_training_stop:
            control.should_log |= args.logging_strategy.value != "no"
            control.should_evaluate |= bool(args.load_best_model_at_end)  # the last weights may be the best

    def _evaluate_all(self, ignore_keys: Any) -> dict[str, float]:
        named = self.eval_dataset if isinstance(self.eval_dataset, dict) else {None: self.eval_dataset}
        metrics: dict[str, float] = {}
        for name, dataset in named.items():
            metrics |= self.evaluate(dataset, ignore_keys, "eval" if name is None else f"eval_{name}")
        self.last_evaluation = self.state.global_step, metrics
        return metrics

    def _note_best(self, metrics: Mapping[str, float]) -> None:
        if not self.args.metric_for_best_model or self.model_parallel:
            return
        if (better := selection.improvement(self.args, metrics, self.state.best_metric)) is not None:
            self.state.best_metric, self.progress.best_step = better, self.state.global_step
            self.control.should_save |= bool(self.args.load_best_model_at_end)

    def log(self, logs: dict[str, Any], **kwargs: Any) -> None:
        if "train_runtime" in logs:
            self._close_training(logs)
            if any(isinstance(c, UploaderCallback) and c.at_train_end for c in self.callback_handler.callbacks):
                self.save_model()  # the upload comes next, and should hold the result
        for key in [key for key, value in logs.items() if value is None]:
            del logs[key]
        super().log(logs, **kwargs)

    def _close_training(self, results: dict[str, Any]) -> None:
        """Corrects the loop's closing figures, which assume an unbroken run of full steps; loads the best weights."""
        whole, seconds = self.progress.whole, time.perf_counter() - self._started
        if not whole.supervised and not self.model_parallel:
            raise UserError(
                "No training row has a supervised token: every label is -100. Check the labels and the lengths."
            )
        results["train_loss"] = whole.loss if whole.supervised else results["train_loss"]
        results["train_samples_per_second"] = (whole.rows - self._first_rows) / seconds
        results["train_steps_per_second"] = (self.state.global_step - self._first_step) / seconds
        if (best := self.best_checkpoint(self._resumed)) is None:
            return
        self.state.best_model_checkpoint = str(best)
        if self.args.load_best_model_at_end and self.progress.best_step != self.state.global_step:
            ranks.on_first_rank(lambda: manifest.verify(best))
            say(f"Loading the best weights, from {best}.")
            self.read_model(best)
            self.last_evaluation = None
