"""All our keys of `finetune` in one class, and the rules that join keys of different groups.

FinetuneArguments is this class and PaddleNLP's TrainingArguments.
"""

from dataclasses import dataclass

from paddle_trainers.config.adapters import AdapterSettings
from paddle_trainers.config.checks import one_of
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.generation import GenerationSettings, RuntimeSettings
from paddle_trainers.config.inherited import INHERITED_KEYS
from paddle_trainers.config.keys import Effect, KeyGroup, Settings, key, keys_of, keys_with, own_keys
from paddle_trainers.config.lora import LoraSettings
from paddle_trainers.config.model import ModelSettings
from paddle_trainers.config.preferences import PreferenceSettings, loss_name, refuse_lockstep_modes
from paddle_trainers.config.quantization import QuantizationSettings
from paddle_trainers.config.sources import SourceSettings
from paddle_trainers.config.task_names import FINETUNE_TASKS, PREFERENCE_TASKS, refuse_keys_of_other_tasks
from paddle_trainers.config.tasks import TaskSettings, refuse_split_model
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.errors import UserError


@dataclass
class JobSettings(Settings):
    task: str = key(
        "causal_lm", f"The job: {', '.join(FINETUNE_TASKS)}.", check=one_of(FINETUNE_TASKS), effects=Effect.READING
    )
    dry_run: bool = key(
        False, "Print the steps, the tokens and the expected memory, and stop.", page="little-memory.md"
    )
    check_memory: bool = key(True, "Refuse a run that is not expected to fit in memory.", page="little-memory.md")
    data_is_unchanged: bool = key(
        False, "Resume a run of release 0.1.0 whose data cannot be shown to be the same.", page="reference/runs.md"
    )
    upload_to: str | None = key(
        None, "Copy the results to this gs://, s3:// or local path.", page="reference/runs.md#uploads"
    )
    upload_checkpoints: bool = key(
        False, "Copy each checkpoint there too.", needs="upload_to", page="reference/runs.md#uploads"
    )

    def check_together(self) -> None:
        refuse_keys_of_other_tasks(self, keys_of(self).values(), self.task)


@dataclass
class OverriddenSettings(Settings):
    """Keys of TrainingArguments that have another default here."""

    device: str | None = key(None, "cpu or gpu. By default a GPU where Paddle sees one.")
    num_cycles: float | None = key(
        None,
        "Waves of a cosine schedule: 0.5 by default, or 1 with restarts.",
        effects=Effect.CHANGES_TRAINING,
        page="reference/runs.md#schedules-and-optimizers",
    )


@dataclass
class FinetuneSettings(
    OverriddenSettings,
    AdapterSettings,
    PreferenceSettings,
    TaskSettings,
    LoraSettings,
    QuantizationSettings,
    ModelSettings,
    TrainerSettings,
    DataSettings,
    JobSettings,  # last, and so checked first: a key that the task would ignore needs no other advice
):
    inherited_keys = INHERITED_KEYS

    def check_together(self) -> None:
        self.check_loss_type(self.task)
        refuse_split_model(self, self.task)
        if self.task in PREFERENCE_TASKS:
            refuse_lockstep_modes(self, self.task)
            self.check_for_loss(loss_name(self.task, self.loss_type), self.label_smoothing)
        if self.adapter_config() is None:
            return
        if self.lora:
            raise UserError("lora and adapter each choose what is trained. Remove one; adapter=lora is LoRA by name.")
        if not self.continue_training:
            raise UserError("An adapter would train on random weights that are never saved. Set continue_training.")


def row_keys() -> list[str]:
    """The keys that say how a task's data becomes rows of tokens."""
    reading = keys_with(FinetuneSettings, Effect.READING | Effect.TOKENIZING)
    names = dict.fromkeys([*keys_of(DataSettings), *reading, "max_negatives", "max_score"])
    return [name for name in names if name not in ("task", "dataset_name_or_path", "reranker_head", "lazy")]


def finetune_key_groups() -> list[KeyGroup]:
    """Each of our keys, in one group."""
    return [
        KeyGroup("The job", own_keys(JobSettings)),
        KeyGroup("The model", own_keys(ModelSettings) + own_keys(RuntimeSettings)),
        KeyGroup("Sources", own_keys(SourceSettings), "reference/data.md#where-rows-come-from"),
        KeyGroup("Data", own_keys(DataSettings), "reference/data.md#from-rows-to-tokens"),
        KeyGroup("Training and evaluation", own_keys(TrainerSettings)),
        KeyGroup("Generation", own_keys(GenerationSettings)),
        KeyGroup("LoRA", own_keys(LoraSettings), "reference/models.md#lora"),
        KeyGroup("Quantization", own_keys(QuantizationSettings), "reference/models.md#frozen-weights"),
        KeyGroup("Adapters", own_keys(AdapterSettings), "reference/adapters.md"),
        KeyGroup("Preferences", own_keys(PreferenceSettings), "reference/tasks.md#preferences"),
        KeyGroup("Tasks with labelled rows", own_keys(TaskSettings), "reference/tasks.md#labelled-rows"),
        KeyGroup("PaddleNLP's keys with another default", own_keys(OverriddenSettings)),
    ]
