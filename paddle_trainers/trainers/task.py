"""The trainer for classification, reranking, embedding and span QA."""

from typing_extensions import Unpack

from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.tasks.base import Task
from paddle_trainers.tasks.labelled import LabelledTask
from paddle_trainers.tasks.objectives.base import Objective
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.signature import KwargsAfterModel, shows_trainer_kwargs


class TaskTrainer(BaseTrainer):
    """Fine-tunes a model with a head, from `load_model` or `add_head`. Takes the arguments of PaddleNLP's Trainer.

    The task is `args.task`, or else that of the model's active head. A dataset is a path or rows of text, as
    `finetune` takes them, or rows of `input_ids` and `labels`.
    """

    task: LabelledTask
    task_type: type[Task] = LabelledTask

    @shows_trainer_kwargs
    def __init__(self, model: TaskModel | None = None, **trainer_kwargs: Unpack[KwargsAfterModel]) -> None:
        super().__init__(model, **trainer_kwargs)

    @property
    def objective(self) -> Objective:
        """The loss and the scores. Assign another to replace them."""
        return self.task.objective

    @objective.setter
    def objective(self, objective: Objective) -> None:
        self.task.objective = objective
