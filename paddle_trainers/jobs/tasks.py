"""`task=classification`, `reranker`, `embedding` and `span_qa`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.checkpoint.loading import config_of, load_model, saved_heads, tokenizer_folder
from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice, say
from paddle_trainers.data.batching.loaders import reseed
from paddle_trainers.data.batching.sequences import TaskCollator
from paddle_trainers.data.labelled.store import TaskSplit, read_splits
from paddle_trainers.data.labelled.tokenizing import TaskLayout
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.adapters import trainer_class, with_adapters
from paddle_trainers.jobs.model import precision, with_lora
from paddle_trainers.jobs.run import Job, wanted_splits
from paddle_trainers.jobs.task_heads import HeadChoice, dataset_for
from paddle_trainers.models.config import CONVERTIBLE
from paddle_trainers.models.encoders import longest_input
from paddle_trainers.models.families import ENCODERS, is_encoder
from paddle_trainers.models.head_spec import HeadSpec, heads_in
from paddle_trainers.models.hub import model_folder
from paddle_trainers.parallel.ranks import together
from paddle_trainers.runners.task_model import TaskModel, as_task_model, with_heads
from paddle_trainers.tasks.objectives.choice import choose_objective, embedding_loss
from paddle_trainers.trainers.selection import result_key, unknown_metric
from paddle_trainers.trainers.task import TaskTrainer


def _max_length(args: Any, config: Mapping[str, Any]) -> int:
    longest = longest_input(config) or args.max_length
    if longest < args.max_length != DataSettings.max_length:
        notice(f"max_length is cut from {args.max_length} to the model's {longest} positions.")
    return min(args.max_length, longest)


def _check_pairs(splits: Mapping[str, TaskSplit], loss: str, max_score: float) -> None:
    shape = splits["train"].shape if "train" in splits else None
    if shape and shape != ("group" if loss == "infonce" else "pair"):
        needs = "a query with positives" if loss == "infonce" else "text_a, text_b and a score"
        raise UserError(f"The {loss} loss needs rows of {needs}, and train has others. Choose another loss_type.")
    for split in splits.values():
        if split.shape != "pair" or loss == "infonce":
            continue
        scores = np.fromiter(split.labels(), float)
        wrong = scores[np.abs(scores) > max_score if loss == "cosine" else ~np.isin(scores, (0, max_score))]
        if len(wrong):
            rule = f"at most max_score, {max_score:g}" if loss == "cosine" else f"0 or max_score, {max_score:g}"
            raise UserError(
                f"{split.name} has the score {wrong.max():g}, and for the {loss} loss a score must be {rule}. Set "
                "max_score to the top of the scale, such as 5, or choose another loss_type."
            )
    if max_score != 1 and (loss == "infonce" or all(split.shape == "group" for split in splits.values())):
        raise UserError("max_score scales the labels of a loss on pairs, and this run has none. Remove it.")


def _model(args: Any, spec: HeadSpec, kept: bool) -> TaskModel:
    reseed(args.seed)
    if args.lora and not args.continue_training:
        raise UserError("LoRA would train on random weights that are never saved. Set continue_training to true.")
    flash = {"use_flash_attention": True} if args.use_flash_attention else {}
    model = load_model(args.model_name_or_path, dtype=precision(args), pretrained=args.continue_training, **flash)
    if flash and not getattr(model, "causal", True):
        raise UserError("use_flash_attention is for causal language models, and this is an encoder. Remove it.")
    if args.lora_path and (saved := saved_heads(folder := model_folder(args.lora_path))):
        model = with_heads(model, *heads_in({**model.config.to_dict(), **saved}, folder))
    if args.lora_path:
        model = with_lora(model, args)
    model = as_task_model(model, keep_lm_head=spec.kind == "yes_no")
    if kept:
        model.head.spec = spec
        model.use_head(model.active_head)
    else:
        model.set_head(spec, model.active_head, args.seed)
    return model if args.lora_path or not (args.lora or lora_layers(model)) else with_lora(model, args)


def build(args: Any) -> Job:
    config = config_of(args.model_name_or_path) | (saved_heads(model_folder(args.lora_path)) if args.lora_path else {})
    if not is_encoder(config) and config["model_type"] not in CONVERTIBLE:
        raise UserError(
            f"task={args.task} does not run on a {config['model_type']!r} model. Choose one of type "
            f"{', '.join([*ENCODERS, *CONVERTIBLE])}."
        )
    codec = TextTokenizer.from_folder(tokenizer_folder(args.tokenizer_name_or_path or args.model_name_or_path))
    specs, active = heads_in(config, Path(args.model_name_or_path))
    choice = HeadChoice(args, config, specs.get(active), codec)
    layout = TaskLayout(
        args.task, _max_length(args, config), choice.pair_template, args.doc_stride, args.label_separator
    )
    splits: dict[str, TaskSplit] = {}
    together(lambda: splits.update(read_splits(args, layout, codec, wanted_splits(args), args.seed)))
    spec, kept = choice.decide(splits)
    datasets = {name: dataset_for(split, spec, args) for name, split in splits.items()}
    first = next(iter(datasets.values()))
    objective = choose_objective(args.task, spec, args, config.get("hidden_size", 0), first)
    if args.task == "embedding":
        _check_pairs(splits, embedding_loss(args, first), args.max_score)
    known = [f"eval_{name}" for name in ("loss", *objective.metrics)]
    if args.metric_for_best_model and args.do_eval and result_key(args.metric_for_best_model) not in known:
        raise unknown_metric(args.metric_for_best_model, known)
    owner = "its own" if kept else "a new"
    head = [f"The model has {owner} head, of depth {spec.depth}."] if spec.depth else []
    say(
        " ".join(
            [f"Task: {objective.description}.", *head, *([] if spec.kind == "span" else [f"Pooling: {spec.pooling}."])]
        )
    )
    if is_encoder(config) and codec.backend.encode("a", "b").type_ids[-1]:
        # Saved without this, the tokenizer would give transformers no types, and so other scores for a pair.
        codec.kept_settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    trainer = trainer_class(model := with_adapters(_model(args, spec, kept), args), TaskTrainer)(
        model,
        args=args,
        tokenizer=codec,
        data_collator=TaskCollator(
            0, layout.max_length if args.pad_to_max_length else None, args.pad_to_multiple_of or 1
        ),
        train_dataset=datasets.get("train"),
        eval_dataset=datasets.get("dev", None if args.do_train else first),
    )
    return Job(trainer, datasets.get("test"))
