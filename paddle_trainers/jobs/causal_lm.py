"""`task=causal_lm`."""

from dataclasses import fields
from typing import Any

from paddle_trainers.checkpoint.loading import config_of, tokenizer_folder
from paddle_trainers.config.data import DataSettings
from paddle_trainers.console import notice
from paddle_trainers.data.batching.batches import Collator
from paddle_trainers.data.text.prepare import prepare
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.adapters import trainer_class
from paddle_trainers.jobs.model import build_model
from paddle_trainers.jobs.run import Job, wanted_splits
from paddle_trainers.models.config import SEQ2SEQ, context_length
from paddle_trainers.parallel.ranks import together
from paddle_trainers.trainers.llama import LlamaTrainer
from paddle_trainers.trainers.selection import result_key, unknown_metric


def data_settings(args: Any, context: int | None) -> DataSettings:
    settings = DataSettings(**{field.name: getattr(args, field.name) for field in fields(DataSettings)})
    if settings.chat_template == args.model_name_or_path:  # PaddleNLP's way to ask for the model's own
        settings.chat_template = None
    if context and settings.max_length > context:
        if settings.max_length != DataSettings.max_length:
            notice(f"max_length is cut from {settings.max_length} to the model's {context} positions.")
        settings.max_length = context
        if settings.src_length >= context:
            settings.src_length = DataSettings.src_length
    return settings


def check_watched_metric(args: Any, generates: bool) -> None:
    names = ["loss", "ppl", "accuracy", *(["rouge1", "rouge2", "rougel", "bleu4"] if generates else [])]
    known = [f"eval_{name}" for name in (names[:2] if args.pipeline_parallel_degree > 1 else names)]
    if args.metric_for_best_model and args.do_eval and result_key(args.metric_for_best_model) not in known:
        raise unknown_metric(args.metric_for_best_model, known)


def check_vocabulary(datasets: dict[str, Any], size: int | None) -> None:
    largest = max(dataset.max_token_id for dataset in datasets.values())
    if size and largest >= size:
        raise UserError(
            f"The data has token id {largest}, and the model has {size} tokens. Use the model's own tokenizer."
        )


def build(args: Any) -> Job:
    generates = args.eval_with_do_generation
    check_watched_metric(args, generates and not args.prediction_loss_only)
    datasets: dict[str, Any] = {}
    config = config_of(args.model_name_or_path)
    if config["model_type"] in SEQ2SEQ:
        raise UserError(f"{args.model_name_or_path} is an encoder-decoder. Set task=seq2seq.")
    codec = TextTokenizer.from_folder(tokenizer_folder(args.tokenizer_name_or_path or args.model_name_or_path))
    settings = data_settings(args, context_length(config))
    together(
        lambda: datasets.update(prepare(settings, codec, wanted_splits(args), seed=args.seed, generation=generates))
    )
    check_vocabulary(datasets, config.get("vocab_size"))
    # PaddleNLP's pipeline and sequence parallelism need batches of one shape.
    fixed = args.pad_to_max_length or args.sequence_parallel or args.pipeline_parallel_degree > 1
    trainer = trainer_class(model := build_model(args), LlamaTrainer)(
        do_generation=generates,
        model=model,
        args=args,
        tokenizer=codec,
        data_collator=Collator(codec.pad_id, settings.max_length if fixed else None, args.pad_to_multiple_of or 1),
        train_dataset=datasets.get("train"),
        eval_dataset=datasets.get("dev"),
    )
    return Job(trainer, datasets.get("test"))
