"""The trainer for encoder-decoder models."""

from copy import copy

from typing_extensions import Unpack

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.transformers import PretrainedConfig

from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.errors import UserError
from paddle_trainers.tasks.base import Task, TaskContext
from paddle_trainers.tasks.seq2seq import Seq2SeqTask, check_seq2seq_arguments
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.signature import TrainerKwargs, shows_trainer_kwargs

# Each attribute that `data_args` may have, and the keys that it sets.
_DATA_ARGS = {
    "val_max_target_length": ("val_max_target_length", "tgt_length"),
    "eval_beams": ("eval_beams", "num_beams"),
    "ignore_pad_token_for_loss": ("ignore_pad_token_for_loss",),
}


class Seq2SeqTrainer(BaseTrainer):
    """Fine-tunes a T5 or a BART. Takes `config` and `data_args`, then the arguments of PaddleNLP's Trainer by name.

    Labels are not shifted. `config` names the pad and EOS tokens, if not the model's own. `data_args` may carry
    `val_max_target_length`, `eval_beams` and `ignore_pad_token_for_loss`, which win over `args`. With
    `args.predict_with_generate`, evaluation also writes text. A dataset may be a path or rows of text too.
    """

    task_type: type[Task] = Seq2SeqTask

    @shows_trainer_kwargs
    def __init__(
        self, config: PretrainedConfig | None = None, data_args: object = None, **trainer_kwargs: Unpack[TrainerKwargs]
    ) -> None:
        if isinstance(config, paddle.nn.Layer):
            raise UserError("Seq2SeqTrainer's first argument is config. Pass the model by name: model=model.")
        if trainer_kwargs.get("args") is not None:
            check_seq2seq_arguments(trainer_kwargs["args"])
        self.model_config = config
        self.data_args = data_args
        super().__init__(**trainer_kwargs)

    def make_task(self, context: TaskContext) -> Task:
        if self.data_args is not None:
            self.settings = _with_data_args(self.settings, self.data_args)
            context.settings = self.settings
        return Seq2SeqTask(context, self.model_config)


def _with_data_args(settings: TrainerSettings, data_args: object) -> TrainerSettings:
    settings = copy(settings)  # they may be the user's own `args`
    for attribute, keys in _DATA_ARGS.items():
        value = getattr(data_args, attribute, None)
        if value is None:
            continue
        for key in keys:
            setattr(settings, key, value)
    return TrainerSettings.of(settings)
