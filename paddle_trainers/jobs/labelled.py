"""The inputs of `task=classification`, `reranker`, `embedding` and `span_qa`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paddle_trainers.checkpoint.model_folders import config_of, saved_heads
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.console import say
from paddle_trainers.data.batching.sequences import TaskCollator
from paddle_trainers.data.labelled.dataset import TaskDataset
from paddle_trainers.data.labelled.store import read_splits
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.adapters import with_adapters
from paddle_trainers.jobs.heads import HeadChoice
from paddle_trainers.jobs.inputs import (
    JobInputs,
    model_name,
    read_tokenizer,
    wanted_splits,
)
from paddle_trainers.jobs.model import load_starting_model
from paddle_trainers.jobs.problem_type import pin_problem_type
from paddle_trainers.models.families import family_of
from paddle_trainers.models.head_spec import HeadSpec, heads_in
from paddle_trainers.models.hub import model_folder
from paddle_trainers.parallel.ranks import on_every_rank
from paddle_trainers.runners.task_model import TaskModel, as_task_model, with_heads
from paddle_trainers.tasks.objectives.base import Objective
from paddle_trainers.tasks.objectives.choice import choose_objective
from paddle_trainers.tasks.reading.labelled import keep_token_types, labelled_datasets
from paddle_trainers.tasks.reading.padding import with_padding
from paddle_trainers.tasks.reading.row_layout import row_layout
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.lora import with_lora


class LabelledData(NamedTuple):
    datasets: dict[str, TaskDataset]
    head: HeadSpec
    is_own_head: bool  # whether the model's own weights serve that head


def labelled_inputs(args: FinetuneArguments) -> JobInputs:
    """The rows are read first, since their labels decide the head, and are checked before the model loads."""
    pin_problem_type(args)
    config = _model_config(args)
    tokenizer = read_tokenizer(args)
    datasets, head, is_own_head = read_with_head(args, tokenizer, config, wanted_splits(args), args.seed)
    first = next(iter(datasets.values()))
    if not args.do_train:  # the trainer tells the loss from the shape of its data
        datasets.setdefault("dev", first)
    objective = choose_objective(args.task, head, args, config.get("hidden_size", 0), first)
    say(_describe(objective, head, is_own_head))

    def load_model() -> TaskModel:
        return with_adapters(_model_with_head(args, head, is_own_head), args)

    collator = with_padding(TaskCollator(0), args, config)
    return JobInputs(load_model, tokenizer, collator, datasets, ["loss", *objective.metrics], head)


def read_with_head(
    settings: FinetuneSettings, tokenizer: TextTokenizer, config: Mapping[str, Any], names: Sequence[str], seed: int
) -> LabelledData:
    """The splits of these names, and the head that they call for. `config` is the model's."""
    own_heads, active = heads_in(config, Path(model_name(settings)))
    own_head = own_heads.get(active)
    layout = row_layout(settings, config, own_head)
    choice = HeadChoice(settings, config, own_head, tokenizer)
    splits = on_every_rank(lambda: read_splits(settings, layout, tokenizer, names, seed))
    head, is_own_head = choice.decide(splits, layout.pair_template)
    keep_token_types(tokenizer, config)
    return LabelledData(labelled_datasets(splits, head, settings, layout, tokenizer, seed), head, is_own_head)


def _model_config(args: FinetuneArguments) -> dict[str, Any]:
    config = config_of(model_name(args))
    if args.lora_path:
        config |= saved_heads(model_folder(args.lora_path))
    return config


def _describe(objective: Objective, head: HeadSpec, is_own_head: bool) -> str:
    sentences = [f"Task: {objective.description}."]
    if head.depth:
        sentences.append(f"The model has {'its own' if is_own_head else 'a new'} head, of depth {head.depth}.")
    if head.kind != "span":
        sentences.append(f"Pooling: {head.pooling}.")
    return " ".join(sentences)


def _model_with_head(args: FinetuneArguments, head: HeadSpec, is_own_head: bool) -> TaskModel:
    overrides = {"use_flash_attention": True} if args.use_flash_attention else {}
    model = load_starting_model(args, **overrides)
    if args.use_flash_attention and family_of(model.config).is_encoder:
        raise UserError("use_flash_attention is for causal language models, and this is an encoder. Remove it.")
    if args.lora_path:  # its file holds the weights of its own heads, so those come first
        folder = model_folder(args.lora_path)
        saved = saved_heads(folder)
        if saved:
            model = with_heads(model, *heads_in({**model.config.to_dict(), **saved}, folder))
        model = with_lora(model, args)
    model = as_task_model(model, keep_lm_head=head.kind == "yes_no")
    if is_own_head:
        model.head.spec = head
        model.use_head(model.active_head)
    else:
        model.set_head(head, model.active_head, args.seed)
    return model if args.lora_path else with_lora(model, args)
