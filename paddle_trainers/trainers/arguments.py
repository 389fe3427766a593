"""Every config key of `run_finetune.py`, in one dataclass that is also a PaddleNLP TrainingArguments."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.callbacks.reporters import check_reporters
from paddle_trainers.config.adapters import AdapterSettings
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.config.trainer import TASKS, JobSettings, TrainerSettings, key, require
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.metrics import TextScores
from paddle_trainers.optim.schedules import schedule_name
from paddle_trainers.trainers.inherited import check_inherited, fall_back_on_cpu
from paddle_trainers.trainers.selection import prefers_lower

_LORA_KEYS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules", "rslora", "lora_plus_scale")
_CHOICES = {
    "task": TASKS,
    **dict.fromkeys(("evaluation_strategy", "save_strategy", "logging_strategy"), ("no", "steps", "epoch")),
    "fp16_opt_level": ("O0", "O1", "O2"),
}


@dataclass
class FinetuneArguments(AdapterSettings, TaskSettings, JobSettings, TrainerSettings, DataSettings, TrainingArguments):
    """Checks its values as it is made, before PaddleNLP would silently clear some of them."""

    if TYPE_CHECKING:  # fields of PaddleNLP's class that are set here
        sharding: Any = ""
        greater_is_better: bool | None = None
        lr_scheduler_type: str = "linear"

    device: str | None = key(None, "cpu or gpu. By default a GPU where Paddle sees one.")
    num_cycles: float | None = key(None, "Waves of a cosine schedule: 0.5 by default, or 1 with restarts.")

    def __post_init__(self) -> None:
        self._check_values()
        self._choose_device()
        alone = self.sharding and paddle.distributed.get_world_size() == 1
        fall_back_on_cpu(self, (f"sharding={self.sharding} (there is one process)",) if alone else ())
        if alone:
            self.sharding, self.sharding_parallel_config = "", ""
        check_inherited(self)
        self._check_ranks()
        if self.pipeline_parallel_degree > 1:  # a pipeline takes batches of one size
            self.per_device_eval_batch_size = self.per_device_train_batch_size * self.gradient_accumulation_steps
        if self.benchmark:
            self.do_eval = self.do_predict = self.load_best_model_at_end = self.eval_on_start = False
            self.evaluation_strategy = self.save_strategy = "no"
            self.report_to, self.early_stopping_patience = ["none"], None
        self.load_best_model_at_end |= self.early_stopping_patience is not None
        if self.greater_is_better is None and self.metric_for_best_model:
            self.greater_is_better = not prefers_lower(self.metric_for_best_model)
        if self.load_best_model_at_end and self.evaluation_strategy == "no":
            raise UserError("Choosing the best model needs evaluations. Set evaluation_strategy to steps or epoch.")
        # PaddleNLP would take do_eval as an order to evaluate at every logging step, and knows fewer schedule names.
        do_eval = self.do_eval or self.evaluation_strategy != "no"
        self.do_eval = self.evaluation_strategy != "no"
        self.lr_scheduler = schedule_name(self.lr_scheduler or self.lr_scheduler_type)
        self.lr_scheduler_type = "linear"
        try:
            TrainingArguments.__post_init__(self)
        except (ValueError, AssertionError) as error:
            raise UserError(f"PaddleNLP refuses these settings: {error}") from error
        self.do_eval = do_eval
        check_reporters(self.report_to)

    def _check_values(self) -> None:
        self.check_data_settings()
        self.check_trainer_settings()
        self.check_job_settings()
        TextScores(self.metric_tokenizer)
        for name, choices in _CHOICES.items():
            value = getattr(getattr(self, name), "value", getattr(self, name))
            if value not in choices:
                raise UserError(
                    f"{name} must be one of {', '.join(choices)}, not {value!r}.{nearest(str(value), choices)}"
                )
            setattr(self, name, value)
        self.check_task_settings()
        counts = (
            "per_device_train_batch_size",
            "per_device_eval_batch_size",
            "gradient_accumulation_steps",
            "lora_rank",
        )
        for name in (*counts, "pad_to_multiple_of", *(["save_steps"] if self.save_strategy == "steps" else [])):
            require(self, name, getattr(self, name) is None or getattr(self, name) >= 1, "at least 1")
        for name in ("learning_rate", "weight_decay", "warmup_steps", "max_grad_norm", "dataloader_num_workers"):
            require(self, name, getattr(self, name) >= 0, "at least 0")
        for name in ("adam_beta1", "adam_beta2", "lora_dropout"):
            require(self, name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        require(self, "adam_epsilon", self.adam_epsilon > 0, "above 0")
        require(self, "seed", 0 <= self.seed < 2**31, "between 0 and 2147483647")
        require(self, "num_train_epochs", self.num_train_epochs > 0 or self.max_steps > 0, "above 0")
        require(self, "max_steps", self.max_steps != 0, "at least 1, or -1 to go by num_train_epochs")
        self.lora |= self.lora_path is not None
        self.check_adapter_settings()
        for name in _LORA_KEYS:
            if not self.lora and getattr(self, name) != getattr(JobSettings, name):
                raise UserError(f"{name} is set, but lora is not. Set lora to true, or remove {name}.")
        if self.upload_checkpoints and not self.upload_to:
            raise UserError("upload_checkpoints is set, but upload_to is not. Say where to upload.")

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

    @property
    def dataset_world_size(self) -> int:
        """The ranks that share a sequence read the same rows, and so count as one."""
        return super().dataset_world_size // self.sequence_parallel_size

    @property
    def dataset_rank(self) -> int:
        return super().dataset_rank // self.sequence_parallel_size

    def _check_sequence_parallelism(self) -> None:
        size, ranks = self.sequence_parallel_size, paddle.distributed.get_world_size()
        if size > 1 and (self.sharding or max(self.tensor_parallel_degree, self.pipeline_parallel_degree) > 1):
            raise UserError("sequence_parallel_size runs beside data parallelism only. Remove it, or the other kind.")
        if ranks % size:
            raise UserError(
                f"sequence_parallel_size is {size}, which does not divide the {ranks} process(es). Start a multiple of "
                f"it, as with python -m paddle.distributed.launch --nproc_per_node {size}."
            )

    def _check_ranks(self) -> None:
        self._check_sequence_parallelism()
        needed = max(self.tensor_parallel_degree, 1) * max(self.pipeline_parallel_degree, 1)
        if (ranks := paddle.distributed.get_world_size()) % needed:
            raise UserError(
                f"tensor_parallel_degree x pipeline_parallel_degree is {needed}, which does not divide the {ranks} "
                "process(es). Start more with python -m paddle.distributed.launch --devices ..."
            )
