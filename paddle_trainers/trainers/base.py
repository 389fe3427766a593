"""The one training loop: PaddleNLP's, fed whole planned steps, and counted in sums.

`BaseTrainer` overrides the hooks of PaddleNLP's Trainer, and hands the work to what it holds: a `Task`, which knows
the loss, `Inputs`, which know the rows, `Steps`, which know the gradients, and a `Checkpointer`, which knows the files.
"""

import os
import time
from abc import ABCMeta
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import (
    Trainer,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from paddlenlp.trainer.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput

from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.callbacks.progress import TerminalProgress
from paddle_trainers.callbacks.run_log import RunLog
from paddle_trainers.callbacks.uploader import UploaderCallback
from paddle_trainers.checkpoint import folder
from paddle_trainers.checkpoint.checkpointer import Checkpointer, Progress, Resume
from paddle_trainers.checkpoint.identity import as_json, model_identity, stored_settings, training_identity
from paddle_trainers.checkpoint.manifest import STATE_FILE
from paddle_trainers.checkpoint.run_folder import RunFolder
from paddle_trainers.config.inherited import model_parallel_mode, sharding_options
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.console import notice, say
from paddle_trainers.data.batching.batches import Batch
from paddle_trainers.data.batching.loaders import Collate, Dataset, EvaluationBatches, MicroBatch, StreamSteps
from paddle_trainers.data.io.memory import is_table
from paddle_trainers.errors import UserError
from paddle_trainers.models.patches import patch_layer_norms
from paddle_trainers.optim import factory
from paddle_trainers.parallel import process, ranks
from paddle_trainers.parallel.sequence import sequence_parallel_group
from paddle_trainers.runners import pipeline
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.sums import Sum
from paddle_trainers.tasks.base import Prediction, Task, TaskContext
from paddle_trainers.tasks.metric_function import MetricFunction
from paddle_trainers.tasks.reading.preparation import preparation_of
from paddle_trainers.totals import Totals
from paddle_trainers.trainers import events, feeding, job_keys, ported, preparing, selection, split, startup
from paddle_trainers.trainers.evaluation import EvaluationRequest, run_evaluation, sums_behind
from paddle_trainers.trainers.guest import Guest
from paddle_trainers.trainers.inherited import on_cpu
from paddle_trainers.trainers.inputs import Inputs
from paddle_trainers.trainers.interruption import Abandoned, Interruption, exit_for
from paddle_trainers.trainers.preview import Preview, planned_rows
from paddle_trainers.trainers.reader import GivenData, each_dataset
from paddle_trainers.trainers.report import RunReport
from paddle_trainers.trainers.signature import KwargsAfterModel, check_trainer_kwargs, shows_trainer_kwargs
from paddle_trainers.trainers.step import Steps, WholeModelSteps
from paddle_trainers.trainers.tokenizers import AnyTokenizer


class _TrainerType(ABCMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        """A trainer that takes its task from its model also counts as that task's trainer, which `acts_as` names."""
        return super().__instancecheck__(instance) or getattr(instance, "acts_as", None) is cls


class BaseTrainer(Trainer, metaclass=_TrainerType):
    """Takes the arguments of PaddleNLP's Trainer. A subclass names its `task_type`, or overrides `make_task`.

    A dataset may be rows of tokens, or anything that `finetune` reads: a path, a list of rows of text, a
    `datasets.Dataset` or a DataFrame. Those are tokenised as the data keys of `args` say, by `tokenizer` or else by the
    model's own. Rows in a list or a `datasets.Dataset` stay as they are for a `data_collator` of your own, whether
    that is passed in or assigned later.
    """

    task_type: type[Task]
    acts_as: type | None = None
    trains_adapters = False
    announces_path = True
    owns_scheduler = False  # whether the schedule comes from the settings, and was not passed in
    later_datasets: Sequence[Dataset] = ()  # besides eval_dataset, those that will be evaluated after training
    metric_function: MetricFunction | None = None  # `finetune`'s compute_metrics

    # Set by PaddleNLP's Trainer.
    model: paddle.nn.Layer
    model_wrapped: paddle.nn.Layer
    optimizer: paddle.optimizer.Optimizer
    lr_scheduler: paddle.optimizer.lr.LRScheduler
    control: TrainerControl
    state: TrainerState
    tokenizer: AnyTokenizer | None

    steps: Steps  # of the present or last training
    step_rate: float  # the last step's
    step_extras: Mapping[str, Sum] = {}

    @shows_trainer_kwargs
    def __init__(self, model: paddle.nn.Layer | None = None, **trainer_kwargs: Unpack[KwargsAfterModel]) -> None:
        if not isinstance(model, paddle.nn.Layer):
            raise UserError(f"{type(self).__name__} needs a model. Pass model=load_model(name), or use finetune.")
        check_trainer_kwargs(type(self).__name__, trainer_kwargs)
        trainer_kwargs["callbacks"] = events.listed_callbacks(trainer_kwargs.get("callbacks"))
        args = trainer_kwargs.get("args") or TrainingArguments(output_dir="tmp_trainer")
        trainer_kwargs["args"] = args
        self.settings = TrainerSettings.of(args)
        startup.adapt_arguments(args, model)
        patch_layer_norms(model)
        ported.prepare_wrapper(model, args, self.settings)
        self.threads = process.use_threads(self.settings.threads)
        self.sequence_group = sequence_parallel_group(args)
        self.quiet = bool(args.disable_tqdm)
        self.progress = Progress()
        self.checkpointer = Checkpointer(self)
        self.run_report = RunReport(self.checkpointer, self.settings)
        self.interruption = Interruption()
        self._guest = Guest(self.checkpointer, is_owner=getattr(args, "are_applied", False))
        task_name = preparing.task_name(getattr(self, "task_type", None), model, args)
        self._inputs = Inputs(self, task_name, model, trainer_kwargs, has_own_loader=self._has_own_loader())
        self.last_evaluation: tuple[int, dict[str, float]] | None = None  # its step, and its metrics
        self._made_up_state: TrainerState | None = None
        self._path_chosen = False
        self._true_settings: dict[str, object] = {}
        super().__init__(model, **self._inputs.prepared)
        ranks.prepare_clean_exit()
        if self.model_parallel:
            split.prepare_model(model, args, self.settings)

        self.task = self.make_task(self._task_context())
        if trainer_kwargs.get("data_collator") is None:
            self.data_collator = self._inputs.make_collator(self.task)
        if self.task.label_names is not None:
            self.label_names = self.task.label_names
        elif args.label_names not in (None, ["labels"]):
            raise UserError(f"label_names is for models with heads, and {type(self).__name__} reads labels. Remove it.")
        self._signature_columns = self.task.columns
        self._add_own_callbacks()

    def _has_own_loader(self) -> bool:
        loaders = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")
        return any(getattr(type(self), name) is not getattr(BaseTrainer, name) for name in loaders)

    def make_task(self, context: TaskContext) -> Task:
        return self.task_type(context)

    def _task_context(self) -> TaskContext:
        has_own_loss = self.criterion is not None or type(self).compute_loss is not Trainer.compute_loss
        return TaskContext(
            model=self.model,
            args=self.args,
            settings=self.settings,
            tokenizer=self.tokenizer,
            dataset=self.eval_dataset if self.train_dataset is None else self.train_dataset,
            custom_loss=self.compute_loss if has_own_loss else None,
            forward_options=self.forward_options,
        )

    def _add_own_callbacks(self) -> None:
        callbacks = self.callback_handler.callbacks
        self.benchmark = events.find_benchmark(callbacks, self.settings.profiler_options)
        self.benchmark.attach(self)
        self.clock = self.benchmark.clock
        self.run_log = RunLog(lambda: self.outputs_folder)
        callbacks[:] = [
            events.OnEvent(on_train_begin=self._keep_made_up_evaluation),
            events.OnEvent(on_optimizer_end=lambda: self.steps.after_update()),  # part of the step, and timed with it
            self.benchmark,  # before the reporters, so that they find the speed in each log
            events.OnEvent(on_train_end=lambda: self.run_report.write()),  # before an upload
            *events.users_callbacks(callbacks, self.benchmark),
            events.OnEvent(on_epoch_begin=self._begin_epoch, on_optimizer_begin=lambda: self.before_update()),
            self.run_log,
            TerminalProgress(self.quiet),
        ]
        if self.settings.early_stopping_patience:
            callbacks.append(selection.Patience(self.settings.early_stopping_patience))

    # What the trainer says of itself

    @property
    def output_dir(self) -> Path:
        return Path(self.args.output_dir)

    @property
    def outputs_folder(self) -> Path:
        return self._guest.outputs_folder

    @property
    def model_parallel(self) -> str | None:
        """The setting that splits the model over ranks, if any. Paddle's fleet then runs it."""
        return model_parallel_mode(self.args)

    @property
    def step_totals(self) -> Totals:
        return self.steps.totals

    @property
    def step_norm(self) -> float | None:
        return self.steps.norm

    def own_parameters(self) -> list[paddle.Tensor]:
        """Those whose optimizer state this rank keeps."""
        return self.steps.own_parameters()

    @property
    def has_perplexity(self) -> bool:
        return self.task.has_perplexity

    @property
    def do_generation(self) -> bool:
        """Whether evaluation also writes text."""
        return self.task.generates

    @do_generation.setter
    def do_generation(self, generates: bool) -> None:
        self.task.set_generation(bool(generates))

    @property
    def data_collator(self) -> Collate:
        return self._data_collator

    @data_collator.setter
    def data_collator(self, collator: Collate) -> None:
        self._data_collator = collator
        if hasattr(self, "_inputs"):  # a subclass may assign one before it calls the constructor
            self._inputs.note_collator(collator)

    def config(self) -> dict[str, object]:
        """Every setting, as JSON values."""
        preparation = preparation_of(self.train_dataset)
        row_keys = as_json(dict(preparation.keys)) if preparation else {}
        return stored_settings(self.args, self.settings) | row_keys | self._true_settings

    def identity(self) -> dict[str, object]:
        """What must stay the same for a checkpoint to continue this run."""
        training = training_identity(self.train_dataset, self.args, self.settings)
        return {**model_identity(self.model), **training, **self.task.identity()}

    def save_task_state(self, folder: Path) -> None:
        self.task.save_state(folder)

    def record_file(self, prefix: str) -> Path:
        """Where evaluation under that prefix writes each row's record."""
        return self._guest.records_folder / self.task.record_file_name(prefix)

    def print_config(self, args: object = None, key: str = "") -> None:
        """The settings are in training_args.json and benchmark.json, so they are printed only when asked for."""
        if args is not None:
            super().print_config(args, key)

    # Setting up a run

    def _wrap_amp_model(self, args: TrainingArguments, model: paddle.nn.Layer) -> None:
        """On a CPU, bf16 is a matter of our kernels alone: no weight is cast, and Paddle's autocast stays off."""
        if on_cpu():
            self.amp_dtype = "bfloat16"
            return
        super()._wrap_amp_model(args, model)
        if not self.model_parallel:  # with sharding, PaddleNLP has made one that expects the fleet's optimizer
            self.scaler = paddle.amp.GradScaler(init_loss_scaling=args.scale_loss)

    def choose_path(self) -> None:
        """Looks at the model as it is now, and says once what runs."""
        process.use_threads(self.threads)  # which hold for one thread, and until another trainer sets its own
        context = self.task.context
        context.model = self.model
        context.tokenizer = self.tokenizer
        context.path = self.task.choose_path()
        if self.sequence_group and not context.path.fast:
            raise UserError(f"sequence_parallel_size needs the fast path, and {context.path.stock_reason}. Remove it.")
        if not context.path.fast:
            startup.adapt_to_stock_path(self.args)
        if self.announces_path and not self._path_chosen:
            say(startup.describe_path(context.path, self.forward_options(), self.threads))
        self._path_chosen = True

    def forward_options(self) -> ForwardOptions:
        """How the model runs here, in training and in evaluation."""
        return ForwardOptions(
            fast=self.task.context.path.fast,
            dtype=self.amp_dtype if self.args.bf16 or self.args.fp16 else None,
            autocast=self.autocast_smart_context_manager,
            sequence_group=self.sequence_group,
        )

    def usable_dataset(self, data: GivenData | None, purpose: str) -> Dataset:
        dataset = self._inputs.dataset(data, purpose)
        rows = self._remove_unused_columns(dataset, description=purpose) if is_table(dataset) else dataset
        return self.task.usable_dataset(rows, purpose)

    def get_train_dataloader(self) -> StreamSteps:
        return feeding.training_steps(
            self.usable_dataset(self.train_dataset, "training"),
            self.data_collator,
            self.args,
            self.settings,
            completed=lambda: self.state.global_step,
            before_step=self.clock.restart,
        )

    def create_scheduler(self, num_training_steps: int) -> paddle.optimizer.lr.LRScheduler:
        given_rate = getattr(self.optimizer, "_learning_rate", None)  # of an optimizer that was passed in
        if self.lr_scheduler is None and given_rate is not None:
            is_schedule = isinstance(given_rate, paddle.optimizer.lr.LRScheduler)
            self.lr_scheduler = (
                given_rate if is_schedule else paddle.optimizer.lr.LambdaDecay(given_rate, lambda _: 1.0)
            )
        if self.lr_scheduler is None:
            settings = self.settings
            ratio = self.task.lr_decay_ratio if settings.lr_decay_ratio is None else settings.lr_decay_ratio
            steps = settings.decay_steps or num_training_steps
            self.lr_scheduler = factory.schedule_for(self.args, settings.lr_scheduler, steps, ratio)
            self.owns_scheduler = True
        elif not self.owns_scheduler:
            notice("The learning rate follows the scheduler or optimizer that was passed in, not the arguments.")
        return self.lr_scheduler

    def create_optimizer(
        self, lr_scheduler: paddle.optimizer.lr.LRScheduler | None = None
    ) -> paddle.optimizer.Optimizer:
        if self.optimizer is not None or self.optimizer_grouped_parameters is not None:
            return super().create_optimizer(lr_scheduler)
        schedule = self.lr_scheduler if lr_scheduler is None else lr_scheduler
        decays = factory.decay_rule(self.model)
        self.optimizer = factory.make_optimizer(
            self.model, self.args, schedule, adafactor=self.settings.adafactor, decays=decays
        )
        return self.optimizer

    def _wrap_model(self, model: paddle.nn.Layer, training: bool = True) -> paddle.nn.Layer:
        """Only a split model gets the fleet's wrappers. Any other's gradients are exchanged however it is run."""
        if not training or model is not self.model:
            return model
        if self.model_parallel:
            self.steps = split.SplitModelSteps(self)
            return super()._wrap_model(model)
        if self.do_grad_scaling:  # this gives an optimizer that was passed in its master weights
            paddle.amp.decorate(model, self.optimizer, self.args.fp16_opt_level, self.amp_dtype)
        self.steps = WholeModelSteps(self)
        return model

    def train(
        self, resume_from_checkpoint: Resume = None, ignore_keys_for_eval: list[str] | None = None
    ) -> TrainOutput:
        """`resume_from_checkpoint` is a checkpoint's folder, or True for the newest in output_dir if there is one."""
        if adapters_of(self.model) is not None and not self.trains_adapters:
            raise UserError("The model has named adapters. Train it with AdapterTrainer or Seq2SeqAdapterTrainer.")
        startup.check_quantized_model(self.model)
        self._inputs.check_training_rows()
        if job_keys.is_left_to_trainer(self.args):
            job_keys.check_training(self.model, self.args, self.callback_handler.callbacks)
        self.choose_path()
        late_save = None if self.settings.benchmark else self.save_model  # for a signal that follows the last step
        with folder.exclusive(self.output_dir), self.interruption.listening(late_save):
            asked = resume_from_checkpoint or self.args.resume_from_checkpoint
            self.checkpointer.begin(asked, is_benchmark=self.settings.benchmark)
            self._guest.take_over()
            resumed = self.checkpointer.resumed
            self.before_weights_change(resumed)
            self.progress = Progress.read(resumed) if resumed else self.fresh_progress()
            ranks.on_first_rank(lambda: self._begin_log(resumed))
            self.last_evaluation = None
            self.run_report.begin_training()
            self._saved_step = -1
            result = super().train(resumed and str(resumed), ignore_keys_for_eval)
        return TrainOutput(result.global_step, result.metrics["train_loss"], result.metrics)

    def before_weights_change(self, saved: Path | None) -> None:
        """Shows the task the rows that are to come. Call it on every rank, before training or loading `saved`."""
        args = self.args

        def training_batches() -> EvaluationBatches:
            rows = planned_rows(self.usable_dataset(self.train_dataset, "training"), args, self.settings)
            batches = feeding.evaluation_batches(rows, self.data_collator, args)
            return replace(batches, batch_size=args.per_device_train_batch_size)  # which is known to fit in memory

        def end_if_signalled() -> None:
            if self.interruption.ask_ranks():
                raise exit_for(self.interruption.agreed_signal)

        most_rounds = args.max_evaluate_steps if args.max_evaluate_steps > 0 else None
        evaluations = [
            Preview(partial(self.get_eval_dataloader, dataset), most_rounds, self.quiet, end_if_signalled)
            for dataset in [*each_dataset(self.eval_dataset), *self.later_datasets]
            if dataset is not None
        ]
        training = Preview(training_batches, None, self.quiet, end_if_signalled)
        self.task.before_weights_change(training, chain.from_iterable(evaluations), saved)

    def _begin_log(self, resumed: Path | None) -> None:
        run_folder = self.checkpointer.folder
        is_from_elsewhere = resumed is not None and not run_folder.has_checkpoint(resumed)
        lines = 0 if is_from_elsewhere else self.progress.log_lines
        self.run_log.keep(lines, run_folder.newest_log() if resumed else None)

    def fresh_progress(self) -> Progress:
        return Progress()

    def _inner_training_loop(
        self,
        args: TrainingArguments,
        model: paddle.nn.Layer,
        loader: Iterable[MicroBatch],
        loader_length: int | None,
        max_steps: int,
        epochs: int,
        *rest: object,
    ) -> TrainOutput:
        self._first_step = self.checkpointer.resumed_step()
        self._first_rows = self.progress.whole.rows
        self._started = time.perf_counter()
        self._closed_step = self._first_step
        if self.checkpointer.resumed:
            self._make_up_evaluation(self.checkpointer.resumed, model, max_steps)
        elif self.settings.eval_on_start and self._evaluate_unless_interrupted(None) is None:
            raise exit_for(self.interruption.ask_ranks())
        if self._first_step >= max_steps or self.progress.stopped_early:
            epochs = 0  # or the loop would take one more step
        # On resuming, the loop would draw a bar even in a log. With amp_master_grad it would exchange gradients again.
        float32_gradients = args.amp_master_grad and bool(self.model_parallel)
        # The fleet's stages 2 and 3 release gradients as they see fit, and fail if they are told to.
        is_fleet_sharded = self.model_parallel and {"stage2", "stage3"} & set(sharding_options(args))
        releases = args.release_grads and not is_fleet_sharded
        with self._loop_sees(disable_tqdm=True, amp_master_grad=float32_gradients, release_grads=releases):
            return super()._inner_training_loop(args, model, loader, loader_length, max_steps, epochs, *rest)

    def _make_up_evaluation(self, checkpoint: Path, model: paddle.nn.Layer, max_steps: int) -> None:
        """The one that a signal cut short, before the checkpoint's step is left behind."""
        is_due = self.progress.evaluation_due and self.args.evaluation_strategy.value != "no"
        self.progress.evaluation_due = False
        if not is_due:
            return
        self.state = TrainerState.load_from_json(checkpoint / STATE_FILE)
        self.state.max_steps = max_steps
        by_paddlenlp = self.checkpointer.by_paddlenlp  # which notes the best evaluation as it saves
        if self.checkpointer.folder.has_checkpoint(checkpoint) and not by_paddlenlp:
            self._saved_step = self._first_step
        self.control = TrainerControl(should_evaluate=True, should_save=by_paddlenlp)
        self.control.should_training_stop = self._first_step >= max_steps
        self._maybe_log_save_evaluate(paddle.zeros([]), model, 0, None)
        self.progress.stopped_early = self.control.should_training_stop and self._first_step < max_steps
        self._made_up_state = self.state

    def _keep_made_up_evaluation(self) -> None:
        """The loop has just read the state from the checkpoint, which lacks that evaluation."""
        if self._made_up_state is not None:
            for name in ("best_metric", "best_model_checkpoint", "log_history"):
                setattr(self.state, name, getattr(self._made_up_state, name))
            self._made_up_state = None

    @contextmanager
    def _loop_sees(self, **values: object) -> Iterator[None]:
        self._true_settings = {name: getattr(self.args, name) for name in values}
        self._set_arguments(values)
        try:
            yield
        finally:
            self._set_arguments(self._true_settings)
            self._true_settings = {}

    def _set_arguments(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            setattr(self.args, name, value)

    def _begin_epoch(self) -> None:
        dataset = feeding.as_indexed(self.train_dataset)
        if dataset is not None:
            steps = feeding.make_plan(self.args, self.settings).steps_per_epoch(len(dataset))
            self.task.begin_epoch(dataset, self.state.global_step // max(steps, 1))

    # One step

    def training_step(self, model: paddle.nn.Layer, inputs: MicroBatch) -> paddle.Tensor:
        """Runs one micro-batch. Its loss is weighted by its share of the whole step's supervised tokens."""
        self.steps.run(inputs)
        return paddle.zeros([])  # the loop's own mean of means goes unused

    def _check_loss_valid(self, loss: paddle.Tensor) -> None:
        """The step's real loss is checked before the update. This one would cost a read."""

    def _enable_delay_scale_loss(self) -> bool:
        """The loop has nothing to divide the gradients by."""
        return False

    def loss_scale(self) -> float:
        return self.steps.loss_scale()

    def before_update(self) -> None:
        self.step_rate = self.optimizer.get_lr()
        self.steps.before_update()

    # Between steps

    def _maybe_log_save_evaluate(
        self,
        tr_loss: paddle.Tensor,
        model: paddle.nn.Layer,
        epoch: int,
        ignore_keys: list[str] | None,
        **kwargs: object,
    ) -> None:
        """The loop calls this after each step, and again at an epoch's end."""
        step = self.state.global_step
        if step != self._closed_step:
            self._closed_step = step
            self._close_step()
        if self.control.should_log and self.progress.unlogged.supervised:
            self._log_steps(kwargs)
        metrics = None
        evaluates = self.control.should_evaluate and self.metrics_at(step) is None
        if evaluates:
            metrics = self._evaluate_unless_interrupted(ignore_keys)
            self.progress.evaluation_due = metrics is None
        if metrics is not None:
            self._note_best(metrics)
        if evaluates or self.args.world_size == 1:  # otherwise the step's own exchange is recent enough
            self.interruption.ask_ranks()
        signal = self.interruption.agreed_signal
        should_save = self.control.should_save or (signal and not self.settings.benchmark)
        if should_save and self._saved_step != step:
            self._save_step(model, metrics)
        self.control.should_log = False
        self.control.should_evaluate = False
        self.control.should_save = False
        if signal:
            advice = f" {self.checkpointer.how_to_resume()}" if self._saved_step == step else ""
            say(f"Interrupted after step {step}.{advice}")
            raise exit_for(signal)
        if not self.checkpointer.by_paddlenlp:  # as it ends, the loop must see no best checkpoint, or it would load it
            best = None if self.control.should_training_stop else self.checkpointer.best_checkpoint()
            self.state.best_model_checkpoint = best and str(best)

    def _close_step(self) -> None:
        if not self.step_totals.supervised:
            notice("Some steps have no supervised token, since all their labels are -100. They add no gradient.")
        self.progress.whole += self.step_totals
        self.progress.unlogged += self.step_totals
        events.bring_forward(self.args, self.state, self.control)

    def _log_steps(self, callback_kwargs: Mapping[str, object]) -> None:
        logs = {
            **self.task.scores(self.progress.unlogged),
            **{name: float(value) for name, value in self.step_extras.items()},
            "learning_rate": self.step_rate,
            "grad_norm": self.step_norm,
            "global_step": self.state.global_step,
        }
        self.progress.unlogged = Totals()
        self.log(logs, **callback_kwargs)

    def metrics_at(self, step: int) -> dict[str, float] | None:
        """Those of the last evaluation during training, if it was of the weights after that step."""
        if self.last_evaluation is None or self.last_evaluation[0] != step:
            return None
        return self.last_evaluation[1]

    def _evaluate_unless_interrupted(self, ignore_keys: list[str] | None) -> dict[str, float] | None:
        """None after a signal, and then nothing is left of the evaluation, even if some data sets were done."""
        lines = self.run_log.lines
        patience_used = self.checkpointer.patience_used()
        should_stop = self.control.should_training_stop
        try:
            with self.interruption.abandoning_evaluations():
                return self._evaluate_all(ignore_keys)
        except Abandoned:
            self.run_log.keep(lines)
            self.checkpointer.set_patience_used(patience_used)
            self.control.should_training_stop = should_stop
            return None

    def _evaluate_all(self, ignore_keys: list[str] | None) -> dict[str, float]:
        datasets = {"eval": self.eval_dataset}
        if isinstance(self.eval_dataset, dict):
            datasets = {f"eval_{name}": dataset for name, dataset in self.eval_dataset.items()}
        metrics: dict[str, float] = {}
        for prefix, dataset in datasets.items():
            metrics |= self.evaluate(dataset, ignore_keys, prefix)
        self.last_evaluation = (self.state.global_step, metrics)
        return metrics

    def _note_best(self, metrics: Mapping[str, float]) -> None:
        if not self.args.metric_for_best_model or self.checkpointer.by_paddlenlp:
            return
        better = selection.improvement(self.args, metrics, self.state.best_metric)
        if better is not None:
            self.state.best_metric = better
            self.progress.best_step = self.state.global_step
            self.control.should_save |= bool(self.args.load_best_model_at_end)

    def log(self, logs: dict[str, Any], **kwargs: object) -> None:
        if "train_runtime" in logs:  # the loop's last log
            self._close_training(logs)
        for key in [key for key, value in logs.items() if value is None]:
            del logs[key]
        super().log(logs, **kwargs)

    def _close_training(self, results: dict[str, Any]) -> None:
        """Corrects the loop's closing figures, which assume an unbroken run of full steps; loads the best weights."""
        whole = self.progress.whole
        if not whole.supervised:
            raise UserError(
                "No training row has a supervised token: every label is -100. Check the labels and the lengths."
            )
        results["train_loss"] = whole.loss
        seconds = time.perf_counter() - self._started
        results["train_samples_per_second"] = (whole.rows - self._first_rows) / seconds
        results["train_steps_per_second"] = (self.state.global_step - self._first_step) / seconds
        best = self.checkpointer.best_checkpoint()
        if best is not None:
            self.state.best_model_checkpoint = str(best)
            if self.args.load_best_model_at_end and self.progress.best_step != self.state.global_step:
                self.checkpointer.load_best_weights(best)
                self.last_evaluation = None
        elif self.args.load_best_model_at_end:  # PaddleNLP may have loaded other weights
            self.last_evaluation = None
        self.run_report.close_training({**results, **self._closing_scores()})
        callbacks = self.callback_handler.callbacks
        if any(isinstance(callback, UploaderCallback) and callback.at_train_end for callback in callbacks):
            self.save_model()  # the upload comes next, and should hold the result

    def _closing_scores(self) -> dict[str, object]:
        """What the evaluations during training say of the weights that it ends with."""
        scores: dict[str, object] = dict(self.metrics_at(self.state.global_step) or {})
        if self.progress.best_step is not None:
            scores["best_step"] = self.progress.best_step
            scores[f"best_{self.args.metric_for_best_model}"] = self.state.best_metric
        return scores

    # Saving and resuming

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, merge_tensor_parallel: bool = False) -> None:
        """Writes the weights, the tokenizer and the settings. Call it on every rank."""
        target = Path(output_dir or self.output_dir)
        with self.interruption.listening(), self.checkpointer.saving_result(target) as with_outputs:
            if self.checkpointer.by_paddlenlp:
                ranks.on_first_rank(lambda: RunFolder(target).discard_result(with_outputs=with_outputs))
                super().save_model(output_dir and os.fspath(output_dir), merge_tensor_parallel)
            else:
                self.checkpointer.save_result(target, with_outputs=with_outputs)
        if target.resolve() == self.output_dir.resolve():
            self._guest.take_over()

    def _save_step(self, model: paddle.nn.Layer, metrics: dict[str, float] | None) -> None:
        self._saved_step = self.state.global_step
        self.progress.log_lines = self.run_log.lines
        self.progress.stopped_early = self.control.should_training_stop and self._saved_step < self.state.max_steps
        self._save_checkpoint(model, metrics=metrics)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _save_checkpoint(self, model: paddle.nn.Layer, metrics: dict[str, float] | None = None) -> None:
        if self.checkpointer.by_paddlenlp:
            save = super()._save_checkpoint
            ranks.together(lambda: save(model, metrics))
            self.checkpointer.complete_paddlenlp_checkpoint()
        else:
            self.checkpointer.save_checkpoint()

    def _load_from_checkpoint(self, checkpoint: str | None = None) -> None:
        if self.checkpointer.by_paddlenlp:
            super()._load_from_checkpoint(checkpoint)
        elif checkpoint is not None:
            self.checkpointer.load_weights(Path(checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.checkpointer.by_paddlenlp:
            super()._load_optimizer_and_scheduler(checkpoint)
        elif checkpoint is not None:
            self.checkpointer.load_training_state(Path(checkpoint))

    def _load_rng_state(self, checkpoint: str) -> None:
        """Our own checkpoints have none: each step seeds the generators from its number."""
        if self.checkpointer.by_paddlenlp:
            super()._load_rng_state(checkpoint)

    # Evaluation

    def evaluate(
        self,
        eval_dataset: GivenData | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Scores a dataset, a path or rows of text; by default the trainer's own `eval_dataset`.

        Each of a dict of datasets is scored under its name. After `train`, the scores also go into report.html. Where
        output_dir holds a run that this trainer had no part in, nothing of that run is lost.
        """
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(given, dict) and all(isinstance(name, str) for name in given):
            each = [self.evaluate(data, ignore_keys, f"{metric_key_prefix}_{name}") for name, data in given.items()]
            return {name: score for scores in each for name, score in scores.items()}
        with self._guest.evaluating():
            metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        self.run_report.add_scores(metrics)
        return metrics

    def predict(
        self, test_dataset: GivenData, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """As `evaluate`, and returns each row's prediction too. Rows of text need no target."""
        with self._guest.evaluating():
            output = super().predict(test_dataset, ignore_keys, metric_key_prefix)
        self.run_report.add_scores(output.metrics)
        return output

    def get_eval_dataloader(self, eval_dataset: GivenData | None = None) -> EvaluationBatches:
        dataset = self.usable_dataset(self.eval_dataset if eval_dataset is None else eval_dataset, "evaluation")
        return feeding.evaluation_batches(dataset, self.data_collator, self.args)

    def get_test_dataloader(self, test_dataset: GivenData) -> EvaluationBatches:
        return self.get_eval_dataloader(self.usable_dataset(test_dataset, "prediction"))

    def evaluation_loop(
        self,
        dataloader: EvaluationBatches,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        max_eval_iters: int | None = -1,
    ) -> EvalLoopOutput:
        self.choose_path()
        self.model.eval()
        wants_predictions = self.compute_metrics is not None or description == "Prediction"
        request = EvaluationRequest(
            description=description,
            prefix=metric_key_prefix,
            keep_predictions=wants_predictions and not self.args.prediction_loss_only,
            max_rounds=max_eval_iters if max_eval_iters and max_eval_iters > 0 else None,
            compute_metrics=self.compute_metrics,
            quiet=self.quiet,
            outputs_folder=self._guest.records_folder,
            interruption=self.interruption,
            metric_function=self.metric_function,
        )
        return self.evaluate_task(self.task, dataloader, request)

    def evaluate_task(self, task: Task, batches: EvaluationBatches, request: EvaluationRequest) -> EvalLoopOutput:
        task.begin_evaluation(
            Preview(lambda: batches, request.max_rounds, self.quiet, self.interruption.check_evaluation)
        )
        return run_evaluation(task, batches, self._predict_batch, request)

    def _predict_batch(self, batch: Batch, *, loss_only: bool) -> Prediction:
        result = self.prediction_step(self.model_wrapped, dict(batch), loss_only)
        loss, predictions, labels = result
        # A subclass may give the batch's mean and no sums.
        totals = result.totals if isinstance(result, Prediction) else sums_behind(loss, self.task.count(batch))
        if self.preprocess_logits_for_metrics is not None and predictions is not None:
            predictions = self.preprocess_logits_for_metrics(predictions, labels)
        return Prediction.with_totals(totals, loss, predictions, labels)

    @paddle.no_grad()
    def prediction_step(
        self, model: paddle.nn.Layer, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[paddle.Tensor | None, paddle.Tensor | None, paddle.Tensor | None]:
        """(loss, predictions, labels). The last two are None with `prediction_loss_only`.

        A language model's predictions are the likeliest ids, as [rows, length, 1], or with generation the new ids.
        """
        if self.args.pipeline_parallel_degree > 1:
            return self._predict_in_pipeline(inputs)
        if not self._path_chosen:
            self.choose_path()
        if self.model.training:
            self.model.eval()
        self.task.context.split_model = self.model_wrapped if self.model_parallel else None
        return self.task.predict(inputs, self.forward_options(), loss_only=prediction_loss_only)

    def _predict_in_pipeline(self, batch: Batch) -> Prediction:
        """A pipeline gives the sums alone."""
        pipe = self._untrained_pipeline if self.model_wrapped is self.model else self.model_wrapped
        schedule = partial(self.prediction_pipeline_step, pipe, prediction_loss_only=True)
        counts = self.task.count(batch)
        return Prediction.of(counts + pipeline.run(pipe, [batch], self.forward_options(), schedule))

    @cached_property
    def _untrained_pipeline(self) -> paddle.nn.Layer:
        """For evaluation before `train`, which wraps the model anew, with its optimizer."""
        pipe = paddle.distributed.fleet.distributed_model(self.model)
        if hasattr(self.model, "_prepare_pipeline_inputs_func"):  # or only input_ids would reach the model
            pipe._prepare_pipeline_inputs_func = self.model._prepare_pipeline_inputs_func
        return pipe
