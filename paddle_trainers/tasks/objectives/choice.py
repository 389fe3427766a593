"""The objective that a task, a head and the settings describe."""

from typing import Any

from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.errors import UserError
from paddle_trainers.models.head_spec import KINDS, HeadSpec
from paddle_trainers.tasks.objectives.base import Objective
from paddle_trainers.tasks.objectives.classification import MultiLabel, Regression, SingleLabel
from paddle_trainers.tasks.objectives.embedding import InfoNce, PairLoss
from paddle_trainers.tasks.objectives.reranking import Listwise, Pointwise
from paddle_trainers.tasks.objectives.span_qa import SpanQa
from paddle_trainers.tasks.objectives.tagging import MultipleChoice, Tagging


def embedding_loss(settings: TaskSettings, dataset: Any) -> str:
    """By default infonce for one of our datasets of queries, and cosine for anything else."""
    of_queries = getattr(getattr(dataset, "split", None), "shape", None) == "group"
    return settings.loss_type or ("infonce" if of_queries else "cosine")


def choose_objective(task: str, spec: HeadSpec, args: Any, width: int, dataset: Any) -> Objective:
    """`width` is the model's hidden size, and `dataset` the one that is trained on, or else the one evaluated."""
    settings, smoothing = TaskSettings.taken_from(args, task), getattr(args, "label_smoothing", 0.0)
    if task not in KINDS[spec.kind]:
        raise UserError(f"The model's head is of kind {spec.kind}, which does not serve task={task}. Add another.")
    if smoothing and spec.kind != "single_label":
        raise UserError("label_smoothing is for language models and single-label classification. Remove it.")
    if task == "reranker":
        settings.check_loss_keys(settings.loss_type or "pointwise")
        return Listwise(settings.loss_temperature or 1.0) if settings.loss_type == "listwise" else Pointwise()
    if task == "embedding":
        settings.check_loss_keys(loss := embedding_loss(settings, dataset))
        if (size := max(settings.matryoshka_sizes or [0])) > width:
            raise UserError(f"matryoshka_sizes has {size}, and the model's vectors have {width} numbers. Lower it.")
        return InfoNce(settings, width) if loss == "infonce" else PairLoss(loss, settings, width)
    if task == "span_qa":
        no_answer = spec.no_answer if settings.allow_no_answer is None else settings.allow_no_answer
        if settings.is_set("no_answer_threshold") and not no_answer:
            raise UserError("no_answer_threshold is set, but every question gets an answer. Set allow_no_answer.")
        return SpanQa(settings, no_answer=no_answer, causal=spec.pooling == "last")
    if task in ("tagging", "multiple_choice"):
        return Tagging(spec.labels) if task == "tagging" else MultipleChoice()
    if spec.kind == "single_label":
        return SingleLabel(spec.labels, smoothing)
    return MultiLabel(spec.labels) if spec.kind == "multi_label" else Regression()
