"""The inputs of `task=classification`, `reranker`, `embedding` and `span_qa`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.checkpoint.model_folders import config_of, saved_heads
from paddle_trainers.console import say
from paddle_trainers.data.batching.sequences import TaskCollator
from paddle_trainers.data.labelled.dataset import Groups, LabelledRows, Questions, ScoredPairs, TaskDataset
from paddle_trainers.data.labelled.labels import LabelReader
from paddle_trainers.data.labelled.released import ReleasedTaskRows
from paddle_trainers.data.labelled.store import TaskSplit, read_splits
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.adapters import with_adapters
from paddle_trainers.jobs.heads import HeadChoice
from paddle_trainers.jobs.inputs import (
    JobInputs,
    check_watched_metric,
    model_name,
    on_every_rank,
    read_tokenizer,
    wanted_splits,
)
from paddle_trainers.jobs.lora import with_lora
from paddle_trainers.jobs.model import load_starting_model
from paddle_trainers.jobs.problem_type import pin_problem_type
from paddle_trainers.jobs.row_layout import row_layout
from paddle_trainers.models.families import family_of
from paddle_trainers.models.head_spec import HeadSpec, heads_in
from paddle_trainers.models.hub import model_folder
from paddle_trainers.runners.task_model import TaskModel, as_task_model, with_heads
from paddle_trainers.tasks.objectives.base import Objective
from paddle_trainers.tasks.objectives.choice import choose_objective, embedding_loss
from paddle_trainers.trainers.arguments import FinetuneArguments


def labelled_inputs(args: FinetuneArguments) -> JobInputs:
    """The rows are read first, since their labels decide the head, and are checked before the model loads."""
    pin_problem_type(args)
    config = _model_config(args)
    tokenizer = read_tokenizer(args)
    own_heads, active = heads_in(config, Path(model_name(args)))
    own_head = own_heads.get(active)
    layout = row_layout(args, config, own_head)
    choice = HeadChoice(args, config, own_head, tokenizer)
    splits = on_every_rank(lambda: read_splits(args, layout, tokenizer, wanted_splits(args), args.seed))
    head, is_own_head = choice.decide(splits, layout.pair_template)

    datasets = {name: _dataset(split, head, args) for name, split in splits.items()}
    if "train" in datasets:
        dataset_of = partial(_dataset, head=head, args=args)
        datasets["train"].released = ReleasedTaskRows(args, layout, tokenizer, args.seed, dataset_of)
    first = next(iter(datasets.values()))
    if not args.do_train:  # the trainer tells the loss from the shape of its data
        datasets.setdefault("dev", first)
    objective = choose_objective(args.task, head, args, config.get("hidden_size", 0), first)
    if args.task == "embedding":
        _check_embedding_rows(splits, embedding_loss(args, first), args.max_score)
    check_watched_metric(args, ["loss", *objective.metrics])
    say(_describe(objective, head, is_own_head))

    if family_of(config).is_encoder and tokenizer.backend.encode("a", "b").type_ids[-1]:
        # Saved without this, the tokenizer would give transformers no types, and so other scores for a pair.
        tokenizer.kept_settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    collator = TaskCollator(0, layout.max_length if args.pad_to_max_length else None, args.pad_to_multiple_of or 1)
    return JobInputs(
        lambda: with_adapters(_model_with_head(args, head, is_own_head), args), tokenizer, collator, datasets, head
    )


def _model_config(args: FinetuneArguments) -> dict[str, Any]:
    config = config_of(model_name(args))
    if args.lora_path:
        config |= saved_heads(model_folder(args.lora_path))
    return config


def _dataset(split: TaskSplit, head: HeadSpec, args: FinetuneArguments) -> TaskDataset:
    """The split's rows in the head's terms."""
    is_trained = split.name == "train"
    if args.task == "classification":
        reader = LabelReader(split.name, head.kind, list(split.labels()))
        reader.report_unknown(head.labels)
        return LabelledRows(split, reader, head.labels)
    if split.form == "question":
        return Questions(split, head.pooling == "last", single_windows=is_trained)
    if split.form == "group":
        return Groups(split, args.task == "embedding", args.max_negatives if is_trained else None, args.seed)
    return ScoredPairs(split, args.max_score)


def _check_embedding_rows(splits: Mapping[str, TaskSplit], loss: str, max_score: float) -> None:
    takes_pairs = loss != "infonce"
    if "train" in splits and splits["train"].form != ("pair" if takes_pairs else "group"):
        needs = "text_a, text_b and a score" if takes_pairs else "a query with positives"
        raise UserError(f"The {loss} loss needs rows of {needs}, and train has others. Choose another loss_type.")
    for split in splits.values():
        if takes_pairs and split.form == "pair":
            _check_scores(split, loss, max_score)
    if max_score != 1 and (not takes_pairs or all(split.form == "group" for split in splits.values())):
        raise UserError("max_score scales the labels of a loss on pairs, and this run has none. Remove it.")


def _check_scores(split: TaskSplit, loss: str, max_score: float) -> None:
    scores = np.fromiter(split.labels(), float)
    if loss == "cosine":
        wrong = scores[np.abs(scores) > max_score]
        rule = f"at most max_score, {max_score:g}"
    else:
        wrong = scores[~np.isin(scores, (0, max_score))]
        rule = f"0 or max_score, {max_score:g}"
    if len(wrong):
        raise UserError(
            f"{split.name} has the score {wrong.max():g}, and for the {loss} loss a score must be {rule}. Set "
            "max_score to the top of the scale, such as 5, or choose another loss_type."
        )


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
