"""`task=seq2seq`."""

from typing import Any

from paddle_trainers.checkpoint.loading import config_of, tokenizer_folder
from paddle_trainers.data.batching.batches import IGNORE_INDEX, Collator
from paddle_trainers.data.batching.seq2seq import Seq2SeqCollator
from paddle_trainers.data.text.seq2seq import prepare_seq2seq
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.adapters import trainer_class
from paddle_trainers.jobs.causal_lm import check_vocabulary, check_watched_metric, data_settings
from paddle_trainers.jobs.model import build_model
from paddle_trainers.jobs.run import Job, wanted_splits
from paddle_trainers.models.config import SEQ2SEQ, context_length
from paddle_trainers.parallel.ranks import together
from paddle_trainers.trainers.seq2seq import Seq2SeqTrainer, check_seq2seq_arguments


def _collator(args: Any, pad_id: int, positions: int | None) -> Seq2SeqCollator:
    fill, multiple = IGNORE_INDEX if args.ignore_pad_token_for_loss else pad_id, args.pad_to_multiple_of or 1
    if not args.pad_to_max_length:
        return Seq2SeqCollator(Collator(pad_id, None, multiple), fill)
    if args.src_length >= args.max_length:
        raise UserError("pad_to_max_length pads sources to src_length and targets to the rest. Lower src_length.")
    source, target = (
        min(length, positions or length) for length in (args.src_length, args.max_length - args.src_length)
    )
    return Seq2SeqCollator(Collator(pad_id, source, multiple), fill, target)


def build(args: Any) -> Job:
    check_seq2seq_arguments(args)
    check_watched_metric(args, args.predict_with_generate and not args.prediction_loss_only)
    config = config_of(args.model_name_or_path)
    if config["model_type"] not in SEQ2SEQ:
        raise UserError(
            f"task=seq2seq trains T5 and BART, and {args.model_name_or_path} is a {config['model_type']!r} model. "
            "Choose one such as google-t5/t5-small, or another task."
        )
    codec = TextTokenizer.from_folder(tokenizer_folder(args.tokenizer_name_or_path or args.model_name_or_path))
    datasets: dict[str, Any] = {}
    settings, splits, positions = data_settings(args, None), wanted_splits(args), context_length(config)
    pad_id = config.get("pad_token_id")
    collator = _collator(args, codec.pad_id if pad_id is None else pad_id, positions)
    together(lambda: datasets.update(prepare_seq2seq(settings, codec, splits, seed=args.seed, positions=positions)))
    check_vocabulary(datasets, config.get("vocab_size"))
    trainer = trainer_class(model := build_model(args), Seq2SeqTrainer)(
        model=model,
        args=args,
        tokenizer=codec,
        data_collator=collator,
        train_dataset=datasets.get("train"),
        eval_dataset=datasets.get("dev"),
    )
    return Job(trainer, datasets.get("test"))
