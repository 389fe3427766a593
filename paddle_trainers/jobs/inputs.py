"""What every job prepares for its trainer, and the steps of that which the jobs share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.data.batching.loaders import Collate, IndexedDataset
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.head_spec import HeadSpec
from paddle_trainers.models.hub import at_revision
from paddle_trainers.trainers import selection
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.tokenizers import stored_tokenizer


@dataclass
class JobInputs:
    load_model: Callable[[], paddle.nn.Layer]  # which is slow, and so comes after every check
    tokenizer: TextTokenizer
    collator: Collate
    datasets: Mapping[str, IndexedDataset]  # by split: train, dev, test
    metrics: Sequence[str]  # those that an evaluation will give
    head: HeadSpec | None = None  # of a task on labelled rows
    prepare_trainer: Callable[[BaseTrainer], None] | None = None


def model_name(args: FinetuneSettings) -> str:
    if not args.model_name_or_path:
        raise UserError("model_name_or_path is not set. Give a Hugging Face name, a model's folder or a run.")
    return at_revision(args.model_name_or_path, args.revision)


def wanted_splits(args: FinetuneArguments) -> list[str]:
    wanted = {"train": args.do_train, "dev": args.do_eval or args.eval_on_start, "test": args.do_predict}
    return [split for split, is_wanted in wanted.items() if is_wanted]


def read_tokenizer(args: FinetuneSettings) -> TextTokenizer:
    return stored_tokenizer(args, model_name(args))


def check_watched_metric(args: FinetuneArguments, metrics: Iterable[str]) -> None:
    """Before the model loads, rather than at the first evaluation. `metrics` are those that it will give."""
    if args.metric_for_best_model and args.do_eval:
        prefixes = ["eval", *(f"eval_{source.name}" for source in args.sources() if source.name)]
        selection.check_watched_metric(args.metric_for_best_model, map("_".join, product(prefixes, metrics)))
