"""The inputs of `task=causal_lm` and `task=seq2seq`. The data is read and checked before the model loads."""

from collections.abc import Callable, Mapping

from paddle_trainers.checkpoint.model_folders import config_of
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Collator
from paddle_trainers.data.batching.loaders import Collate
from paddle_trainers.data.batching.seq2seq import Seq2SeqCollator
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.jobs.inputs import (
    JobInputs,
    model_name,
    read_tokenizer,
    wanted_splits,
)
from paddle_trainers.jobs.model import build_model
from paddle_trainers.jobs.template_date import pin_template_date
from paddle_trainers.jobs.tokens import add_tokens, starts_from_adapter
from paddle_trainers.models.families import family_of
from paddle_trainers.parallel.ranks import on_every_rank
from paddle_trainers.tasks.reading.padding import with_padding
from paddle_trainers.tasks.reading.texts import lacks_date, read_texts
from paddle_trainers.tasks.seq2seq import check_seq2seq_arguments
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.tokens import train_untrained_tokens


def causal_lm_inputs(args: FinetuneArguments) -> JobInputs:
    return decoder_inputs(args, Collator, _metrics(args))


def decoder_inputs(args: FinetuneArguments, make_collator: Callable[[int], Collate], metrics: list[str]) -> JobInputs:
    """Of any task on a causal language model. `make_collator` takes the pad id."""
    config = config_of(model_name(args))
    family = family_of(config)
    if family.is_encoder_decoder:
        advice = "Set task=seq2seq" if args.task == "causal_lm" else f"task={args.task} needs a causal language model"
        raise UserError(f"{args.model_name_or_path} is an encoder-decoder. {advice}.")
    if family.is_encoder:
        raise UserError(
            f"{args.model_name_or_path} is an encoder, which writes no text. Set task to classification, reranker, "
            "embedding or span_qa."
        )
    tokenizer = read_tokenizer(args)
    added = add_tokens(args, tokenizer, family)
    if lacks_date(args, tokenizer):
        pin_template_date(args)
    datasets = on_every_rank(lambda: read_texts(args, tokenizer, config, wanted_splits(args), args.seed))
    if not (added.new or starts_from_adapter(args)):  # either may give the model more tokens than its config has
        _check_vocabulary(datasets, config.get("vocab_size"))
    collator = with_padding(make_collator(tokenizer.pad_id), args, config)

    def load_model() -> paddle.nn.Layer:
        model = build_model(args, added)
        _check_vocabulary(datasets, getattr(model.config, "vocab_size", None))
        if args.do_train and args.train_untrained_tokens:
            train_untrained_tokens(model, args, tokenizer, datasets["train"])
        return model

    return JobInputs(load_model, tokenizer, collator, datasets, metrics)


def seq2seq_inputs(args: FinetuneArguments) -> JobInputs:
    check_seq2seq_arguments(args)
    config = config_of(model_name(args))
    family = family_of(config)
    if not (family.is_encoder_decoder and family.is_supported):
        raise UserError(
            f"task=seq2seq trains T5 and BART, and {args.model_name_or_path} is a {config['model_type']!r} model. "
            "Choose one such as google-t5/t5-small, or another task."
        )
    tokenizer = read_tokenizer(args)
    pad_id = tokenizer.pad_id if config.get("pad_token_id") is None else config["pad_token_id"]
    label_fill = IGNORE_INDEX if args.ignore_pad_token_for_loss else pad_id
    collator = with_padding(Seq2SeqCollator(Collator(pad_id), label_fill), args, config)
    datasets = on_every_rank(lambda: read_texts(args, tokenizer, config, wanted_splits(args), args.seed))
    _check_vocabulary(datasets, config.get("vocab_size"))
    return JobInputs(lambda: build_model(args), tokenizer, collator, datasets, _metrics(args))


def _metrics(args: FinetuneArguments) -> list[str]:
    if args.eval_with_do_generation and not args.prediction_loss_only:
        return ["loss", "ppl", "accuracy", "rouge1", "rouge2", "rougel", "bleu4"]
    return ["loss", "ppl", "accuracy"]


def _check_vocabulary(datasets: Mapping[str, TokenDataset], vocab_size: int | None) -> None:
    largest = max(dataset.max_token_id for dataset in datasets.values())
    if vocab_size and largest >= vocab_size:
        raise UserError(
            f"The data has token id {largest}, and the model has {vocab_size} tokens. Use the model's own tokenizer."
        )
