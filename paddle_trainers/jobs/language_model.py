"""The inputs of `task=causal_lm` and `task=seq2seq`. The data is read and checked before the model loads."""

from collections.abc import Callable, Mapping

from paddle_trainers.checkpoint.model_folders import config_of
from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Collator
from paddle_trainers.data.batching.loaders import Collate
from paddle_trainers.data.batching.seq2seq import Seq2SeqCollator
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.data.text.released import ReleasedRows
from paddle_trainers.data.text.seq2seq import prepare_seq2seq
from paddle_trainers.data.tokenizer.template_choice import chosen_template, writes_date
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.jobs.inputs import (
    JobInputs,
    check_watched_metric,
    model_name,
    on_every_rank,
    read_tokenizer,
    wanted_splits,
)
from paddle_trainers.jobs.model import build_model
from paddle_trainers.jobs.template_date import pin_template_date
from paddle_trainers.jobs.tokens import add_tokens, starts_from_adapter, train_untrained_tokens
from paddle_trainers.models.families import family_of
from paddle_trainers.tasks.seq2seq import check_seq2seq_arguments
from paddle_trainers.trainers.arguments import FinetuneArguments


def causal_lm_inputs(args: FinetuneArguments) -> JobInputs:
    check_watched_metric(args, _metrics(args))

    def read(settings: DataSettings, tokenizer: TextTokenizer) -> dict[str, TokenDataset]:
        splits = wanted_splits(args)
        datasets = prepare(settings, tokenizer, splits, seed=args.seed, generation=args.eval_with_do_generation)
        if "train" in datasets:
            datasets["train"].released = ReleasedRows(settings, tokenizer, args.seed)
        return datasets

    def collator(pad_id: int, max_length: int) -> Collator:
        is_fixed = args.pad_to_max_length or args.sequence_parallel  # which needs batches of one shape
        return Collator(pad_id, max_length if is_fixed else None, args.pad_to_multiple_of or 1)

    return decoder_inputs(args, read, collator)


def decoder_inputs(
    args: FinetuneArguments,
    read: Callable[[DataSettings, TextTokenizer], dict[str, TokenDataset]],
    make_collator: Callable[[int, int], Collate],
) -> JobInputs:
    """Of any task on a causal language model. `make_collator` takes the pad id and the longest row's length."""
    config = config_of(model_name(args))
    family = family_of(config)
    if family.is_encoder_decoder:
        advice = "Set task=seq2seq" if args.task == "causal_lm" else f"task={args.task} needs a causal language model"
        raise UserError(f"{args.model_name_or_path} is an encoder-decoder. {advice}.")
    tokenizer = read_tokenizer(args)
    added = add_tokens(args, tokenizer, family)
    settings = _data_settings(args, family.context_length(config))
    if writes_date(chosen_template(settings, tokenizer)):
        pin_template_date(args)
        settings.chat_template_date = args.chat_template_date
    datasets = on_every_rank(lambda: read(settings, tokenizer))
    if not (added.new or starts_from_adapter(args)):  # either may give the model more tokens than its config has
        _check_vocabulary(datasets, config.get("vocab_size"))
    collator = make_collator(tokenizer.pad_id, settings.max_length)

    def load_model() -> paddle.nn.Layer:
        model = build_model(args, added)
        _check_vocabulary(datasets, getattr(model.config, "vocab_size", None))
        if args.do_train:
            train_untrained_tokens(model, args, tokenizer, datasets["train"])
        return model

    return JobInputs(load_model, tokenizer, collator, datasets)


def seq2seq_inputs(args: FinetuneArguments) -> JobInputs:
    check_seq2seq_arguments(args)
    check_watched_metric(args, _metrics(args))
    config = config_of(model_name(args))
    family = family_of(config)
    if not (family.is_encoder_decoder and family.is_supported):
        raise UserError(
            f"task=seq2seq trains T5 and BART, and {args.model_name_or_path} is a {config['model_type']!r} model. "
            "Choose one such as google-t5/t5-small, or another task."
        )
    tokenizer = read_tokenizer(args)
    settings = _data_settings(args, None)
    positions = family.context_length(config)
    pad_id = tokenizer.pad_id if config.get("pad_token_id") is None else config["pad_token_id"]
    collator = _seq2seq_collator(args, pad_id, positions)
    splits = wanted_splits(args)
    datasets = on_every_rank(lambda: prepare_seq2seq(settings, tokenizer, splits, seed=args.seed, positions=positions))
    if "train" in datasets:
        datasets["train"].released = ReleasedRows(settings, tokenizer, args.seed, is_seq2seq=True, positions=positions)
    _check_vocabulary(datasets, config.get("vocab_size"))
    return JobInputs(lambda: build_model(args), tokenizer, collator, datasets)


def _metrics(args: FinetuneArguments) -> list[str]:
    if args.eval_with_do_generation and not args.prediction_loss_only:
        return ["loss", "ppl", "accuracy", "rouge1", "rouge2", "rougel", "bleu4"]
    return ["loss", "ppl", "accuracy"]


def _data_settings(args: FinetuneArguments, context_length: int | None) -> DataSettings:
    """With lengths that fit the model."""
    settings = DataSettings.copy_of(args)
    if settings.chat_template == args.model_name_or_path:  # PaddleNLP's way to ask for the model's own
        settings.chat_template = None
    if context_length and settings.max_length > context_length:
        if settings.is_set("max_length"):
            notice(f"max_length is cut from {settings.max_length} to the model's {context_length} positions.")
        settings.max_length = context_length
        if settings.src_length >= context_length:
            settings.src_length = DataSettings.src_length
    return settings


def _check_vocabulary(datasets: Mapping[str, TokenDataset], vocab_size: int | None) -> None:
    largest = max(dataset.max_token_id for dataset in datasets.values())
    if vocab_size and largest >= vocab_size:
        raise UserError(
            f"The data has token id {largest}, and the model has {vocab_size} tokens. Use the model's own tokenizer."
        )


def _seq2seq_collator(args: FinetuneArguments, pad_id: int, positions: int | None) -> Seq2SeqCollator:
    label_fill = IGNORE_INDEX if args.ignore_pad_token_for_loss else pad_id
    multiple = args.pad_to_multiple_of or 1
    if not args.pad_to_max_length:
        return Seq2SeqCollator(Collator(pad_id, None, multiple), label_fill)
    if args.src_length >= args.max_length:
        raise UserError("pad_to_max_length pads sources to src_length and targets to the rest. Lower src_length.")
    longest = positions or args.max_length
    source_length = min(args.src_length, longest)
    target_length = min(args.max_length - args.src_length, longest)
    return Seq2SeqCollator(Collator(pad_id, source_length, multiple), label_fill, target_length)
