"""The trainers for preferences. Their reference is the model as it was given."""

from typing_extensions import Unpack

from paddle_trainers.framework import paddle
from paddle_trainers.tasks.base import Task
from paddle_trainers.tasks.preferences.dpo import DPOTask
from paddle_trainers.tasks.preferences.kto import KTOTask
from paddle_trainers.trainers.adapter import AdapterTrainer
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.signature import KwargsAfterModel, shows_trainer_kwargs


class DPOTrainer(BaseTrainer):
    """Tunes a causal language model on pairs of answers. Takes the arguments of PaddleNLP's Trainer.

    A dataset is a path or rows of text, as `finetune` takes them, or rows of the token ids `prompt_ids`, `chosen_ids`
    and `rejected_ids`. `args.loss_type` chooses the loss.
    """

    task_type: type[Task] = DPOTask

    @shows_trainer_kwargs
    def __init__(self, model: paddle.nn.Layer | None = None, **trainer_kwargs: Unpack[KwargsAfterModel]) -> None:
        super().__init__(model, **trainer_kwargs)


class KTOTrainer(BaseTrainer):
    """Tunes a causal language model on single answers. Takes the arguments of PaddleNLP's Trainer.

    A dataset is a path or rows of text, as `finetune` takes them, or rows of the token ids `prompt_ids` and
    `completion_ids`, with a `label` that is true if the answer is desirable.
    """

    task_type: type[Task] = KTOTask

    @shows_trainer_kwargs
    def __init__(self, model: paddle.nn.Layer | None = None, **trainer_kwargs: Unpack[KwargsAfterModel]) -> None:
        super().__init__(model, **trainer_kwargs)


class DPOAdapterTrainer(AdapterTrainer):
    """For the command, on a model with named adapters."""

    task_type: type[Task] = DPOTask


class KTOAdapterTrainer(AdapterTrainer):
    """For the command, on a model with named adapters."""

    task_type: type[Task] = KTOTask
