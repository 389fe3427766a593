"""The objective that a task, a head and the settings describe."""

import sys

from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.data.labelled.dataset import TaskDataset
from paddle_trainers.errors import UserError
from paddle_trainers.models.head_spec import KINDS, HeadSpec
from paddle_trainers.tasks.objectives.base import Objective
from paddle_trainers.tasks.objectives.classification import MultiLabel, Regression, SingleLabel
from paddle_trainers.tasks.objectives.embedding import InfoNce, PairLoss
from paddle_trainers.tasks.objectives.multiple_choice import MultipleChoice
from paddle_trainers.tasks.objectives.reranking import Listwise, Pointwise
from paddle_trainers.tasks.objectives.span_qa import SpanQa
from paddle_trainers.tasks.objectives.tagging import Tagging


def embedding_loss(settings: TaskSettings, dataset: object) -> str:
    """By default infonce for one of our datasets of queries, and cosine for anything else."""
    if settings.loss_type:
        return settings.loss_type
    if isinstance(dataset, TaskDataset) and dataset.split.form == "group":
        return "infonce"
    return "cosine"


def choose_objective(task: str, spec: HeadSpec, args: object, width: int, dataset: object) -> Objective:
    """`args` has the settings as attributes, and may be of any class.

    `width` is the model's hidden size, and `dataset` the one that is trained on, or else the one evaluated.
    """
    settings = TaskSettings.for_task(args, task)
    smoothing = getattr(args, "label_smoothing", 0.0)
    if task not in KINDS[spec.kind]:
        raise UserError(f"The model's head is of kind {spec.kind}, which does not serve task={task}. Add another.")
    if smoothing and spec.kind != "single_label":
        raise UserError("label_smoothing is for language models and single-label classification. Remove it.")
    if task == "reranker":
        return _reranking(settings)
    if task == "embedding":
        return _embedding(settings, width, dataset)
    if task == "span_qa":
        return _span_qa(settings, spec)
    if task == "tagging":
        return Tagging(spec.labels)
    if task == "multiple_choice":
        return MultipleChoice()
    if spec.kind == "single_label":
        return SingleLabel(spec.labels, smoothing)
    if spec.kind == "multi_label":
        return MultiLabel(spec.labels)
    return Regression()


def _reranking(settings: TaskSettings) -> Objective:
    loss_type = settings.loss_type or "pointwise"
    settings.check_loss_keys(loss_type)
    if loss_type == "listwise":
        return Listwise(settings.loss_temperature or 1.0)
    return Pointwise()


def _embedding(settings: TaskSettings, width: int, dataset: object) -> Objective:
    loss_type = embedding_loss(settings, dataset)
    settings.check_loss_keys(loss_type)
    longest = max(settings.matryoshka_sizes or [0])
    if longest > width:
        raise UserError(f"matryoshka_sizes has {longest}, and the model's vectors have {width} numbers. Lower it.")
    if loss_type == "infonce":
        return InfoNce(settings, width)
    return PairLoss(loss_type, settings, width)


def compares_rows(args: object, dataset: object) -> bool:
    """Whether the embedding task's objective is `batch_wide`. It is known before the model, and so its width."""
    return _embedding(TaskSettings.for_task(args, "embedding"), sys.maxsize, dataset).batch_wide


def _span_qa(settings: TaskSettings, spec: HeadSpec) -> Objective:
    no_answer = spec.no_answer if settings.allow_no_answer is None else settings.allow_no_answer
    if settings.is_set("no_answer_threshold") and not no_answer:
        raise UserError("no_answer_threshold is set, but every question gets an answer. Set allow_no_answer.")
    return SpanQa(settings, no_answer=no_answer, causal=spec.pooling == "last")
