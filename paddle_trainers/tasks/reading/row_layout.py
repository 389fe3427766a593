"""How a run lays out labelled rows for its model. Imports no Paddle, so that `inspect` shows the same rows."""

from collections.abc import Mapping
from typing import Any

from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.console import notice
from paddle_trainers.data.labelled.tokenizing import TaskLayout
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import longest_input
from paddle_trainers.models.families import family_of, model_types
from paddle_trainers.models.family import ModelKind
from paddle_trainers.models.head_spec import KINDS, HeadSpec

PAIR_TEMPLATE = "{text_a}\n{text_b}"
YES_NO_TEMPLATE = "Query: {text_a}\nDocument: {text_b}\nDoes the document answer the query? Say yes or no.\nAnswer:"


def row_layout(settings: FinetuneSettings, config: Mapping[str, Any], own_head: HeadSpec | None) -> TaskLayout:
    """`config` is the model's, and `own_head` its active head. Refuses a model that the task does not run on."""
    if not family_of(config).takes_heads:
        raise UserError(
            f"task={settings.task} does not run on a {config['model_type']!r} model. Choose one of type "
            f"{', '.join(model_types(ModelKind.ENCODER, ModelKind.DECODER))}."
        )
    pair_template = _pair_template(settings, config, own_head)
    max_length = _max_length(settings, config)
    return TaskLayout(settings.task, max_length, pair_template, settings.doc_stride, settings.label_separator)


def uses_yes_no(settings: FinetuneSettings, own_head: HeadSpec | None) -> bool:
    """Whether the run is a reranker that scores by a causal model's logits of yes and no."""
    if settings.reranker_head:
        return settings.reranker_head == "yes_no"
    return settings.task == "reranker" and own_head is not None and own_head.kind == "yes_no"


def reusable_head(settings: FinetuneSettings, own_head: HeadSpec | None) -> HeadSpec | None:
    """The model's own head, if it is of a kind that serves this run."""
    if own_head is None or settings.task not in KINDS[own_head.kind]:
        return None
    return own_head if uses_yes_no(settings, own_head) == (own_head.kind == "yes_no") else None


def _pair_template(settings: FinetuneSettings, config: Mapping[str, Any], own_head: HeadSpec | None) -> str | None:
    yes_no = uses_yes_no(settings, own_head)
    is_encoder = family_of(config).is_encoder
    if is_encoder and (yes_no or settings.pair_template):
        name = "reranker_head=yes_no" if yes_no else "pair_template"
        raise UserError(f"{name} is for causal language models, and this is an encoder. Remove it.")
    if is_encoder or settings.task == "embedding":
        return None
    if settings.pair_template:
        return settings.pair_template
    head = reusable_head(settings, own_head)
    if head and head.pair_template:
        return head.pair_template
    return YES_NO_TEMPLATE if yes_no else PAIR_TEMPLATE


def _max_length(settings: FinetuneSettings, config: Mapping[str, Any]) -> int:
    longest = longest_input(config)
    if not longest or settings.max_length <= longest:
        return settings.max_length
    if settings.max_length != DataSettings.max_length:
        notice(f"max_length is cut from {settings.max_length} to the model's {longest} positions.")
    return longest
