"""Every config key of `run_finetune.py`, in one dataclass that is also a PaddleNLP TrainingArguments."""

import warnings
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.callbacks.destination import Destination
from paddle_trainers.callbacks.reporters import prepare_reporters
from paddle_trainers.config.checks import above, at_least
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.config.keys import Effect, keys_with
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.optim.schedules import schedule_name
from paddle_trainers.parallel import gloo
from paddle_trainers.trainers.argument_checks import explains_keywords, settle_types
from paddle_trainers.trainers.inherited import check_inherited, fall_back_on_cpu, has_flash_attention
from paddle_trainers.trainers.selection import prefers_lower


@explains_keywords
@dataclass
class FinetuneArguments(FinetuneSettings, TrainingArguments):
    """PaddleNLP's TrainingArguments and all our keys, which docs/reference/keys.md lists.

    It checks its values as it is made, before PaddleNLP would silently clear some of them. A trainer applies the keys
    of the data to a path or to rows of text, and those of LoRA to a model that has none. Any key that it cannot act on
    is refused, or named in a notice.
    """

    are_applied = False  # whether a job has built the model and read the data by these keys

    if TYPE_CHECKING:  # fields of PaddleNLP's class that are read here before they are set
        sharding: str = ""
        pipeline_parallel_config: str = ""
        use_flash_attention: bool | None = None
        greater_is_better: bool | None = None
        lr_scheduler_type: str = "linear"
        do_eval: bool = False
        load_best_model_at_end: bool = False
        evaluation_strategy: str = "no"
        save_strategy: str = "steps"

    def __post_init__(self) -> None:
        settle_types(self, FinetuneArguments)
        self._unwrap_enums()
        self.check()
        if self.upload_to:
            Destination(self.upload_to)  # refuses an address with a password, which the saved settings would hold
        self._name_idle_search_keys()
        self._choose_device()
        self._fall_back()
        check_inherited(self)
        if self.use_flash_attention is None:
            self.use_flash_attention = bool(
                model_parallel_mode(self) and (self.bf16 or self.fp16) and has_flash_attention()
            )
        self._check_ranks()
        if self.pipeline_parallel_degree > 1:  # a pipeline takes batches of one size
            self.per_device_eval_batch_size = self.per_device_train_batch_size * self.gradient_accumulation_steps
        if self.benchmark:
            self._only_train()
        self._settle_best_model()
        gloo.mend_groups()
        self._run_paddlenlps_post_init()
        prepare_reporters(self)

    def check_together(self) -> None:
        if self.save_strategy == "steps":
            at_least(1)("save_steps", self.save_steps)
        if self.max_steps < 0:
            above(0)("num_train_epochs", self.num_train_epochs)

    @property
    def dataset_world_size(self) -> int:
        """The ranks that share a sequence read the same rows, and so count as one."""
        return super().dataset_world_size // self.sequence_parallel_size

    @property
    def dataset_rank(self) -> int:
        return super().dataset_rank // self.sequence_parallel_size

    def _unwrap_enums(self) -> None:
        """A strategy may be given as PaddleNLP's enum, and is compared with text until PaddleNLP has read it."""
        for name in ("evaluation_strategy", "save_strategy", "logging_strategy"):
            strategy = getattr(self, name)
            if isinstance(strategy, Enum):
                setattr(self, name, strategy.value)

    def _name_idle_search_keys(self) -> None:
        if self.eval_with_do_generation:
            return
        for name in keys_with(self, Effect.SEARCH):
            if self.is_set(name):
                notice(f"{name} has no effect on this run's evaluation, since predict_with_generate is off.")

    def _choose_device(self) -> None:
        if self.no_cuda or self.device == "cpu":
            paddle.set_device("cpu")
        present = paddle.get_device().partition(":")[0]
        if self.device not in (None, present):
            raise UserError(
                f"device={self.device} was asked for, but Paddle sees only a {present}. Remove the setting, or for a "
                "GPU install paddlepaddle-gpu; `paddle-trainers doctor` shows what Paddle sees."
            )
        self.device = present

    def _fall_back(self) -> None:
        """Turns off what this machine cannot do and the result does not depend on."""
        turned_off = []
        if self.sharding and paddle.distributed.get_world_size() == 1:
            turned_off.append(f"sharding={self.sharding} (there is one process)")
            self.sharding = ""
            self.sharding_parallel_config = ""
            self.paddlenlp_checkpoints = False
        fall_back_on_cpu(self, also=turned_off)

    def _check_ranks(self) -> None:
        ranks = paddle.distributed.get_world_size()
        sequence_ranks = self.sequence_parallel_size
        model_ranks = max(self.tensor_parallel_degree, 1) * max(self.pipeline_parallel_degree, 1)
        if sequence_ranks > 1 and (self.sharding or model_ranks > 1):
            raise UserError("sequence_parallel_size runs beside data parallelism only. Remove it, or the other kind.")
        if ranks % sequence_ranks:
            raise UserError(
                f"sequence_parallel_size is {sequence_ranks}, which does not divide the {ranks} process(es). Start a "
                f"multiple of it, as with python -m paddle.distributed.launch --nproc_per_node {sequence_ranks}."
            )
        if ranks % model_ranks:
            raise UserError(
                f"tensor_parallel_degree x pipeline_parallel_degree is {model_ranks}, which does not divide the "
                f"{ranks} process(es). Start more with python -m paddle.distributed.launch --devices ..."
            )
        if self.sharding and ranks // model_ranks % max(self.sharding_parallel_degree, 1):
            raise UserError(
                f"sharding_parallel_degree is {self.sharding_parallel_degree}, which does not divide the "
                f"{ranks // model_ranks} rank(s) that read different rows. Remove it to shard over all of them."
            )

    def _only_train(self) -> None:
        self.do_eval = False
        self.do_predict = False
        self.eval_on_start = False
        self.evaluation_strategy = "no"
        self.save_strategy = "no"
        self.load_best_model_at_end = False
        self.early_stopping_patience = None
        self.report_to = ["none"]

    def _settle_best_model(self) -> None:
        if self.early_stopping_patience is not None:
            self.load_best_model_at_end = True
        if self.greater_is_better is None and self.metric_for_best_model:
            self.greater_is_better = not prefers_lower(self.metric_for_best_model)
        if self.load_best_model_at_end and self.evaluation_strategy == "no":
            raise UserError("Choosing the best model needs evaluations. Set evaluation_strategy to steps or epoch.")

    def _run_paddlenlps_post_init(self) -> None:
        # PaddleNLP knows fewer names of schedules, so it is shown one that it knows.
        self.lr_scheduler = schedule_name(self.lr_scheduler or self.lr_scheduler_type)
        self.lr_scheduler_type = "linear"
        # It would take do_eval alone as an order to evaluate at every logging step.
        evaluates_in_training = self.evaluation_strategy != "no"
        evaluates = self.do_eval or evaluates_in_training
        self.do_eval = evaluates_in_training
        if self.sequence_parallel and self.pipeline_parallel_degree > 1:  # it would do the same, with a warning
            given = self.pipeline_parallel_config.replace(",", " ")
            self.pipeline_parallel_config = f"{given} disable_partial_send_recv".strip()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`offload` is not supported")  # it is passed on all the same
                if not self.sharding_parallel_config:
                    warnings.filterwarnings("ignore", "For pipeline parallel with sharding")
                TrainingArguments.__post_init__(self)
        except (ValueError, AssertionError) as error:
            raise UserError(f"PaddleNLP refuses these settings: {error}") from error
        self.do_eval = evaluates
