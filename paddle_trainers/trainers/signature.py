"""The arguments of PaddleNLP's Trainer, which every public trainer takes and passes on."""

import inspect
from collections.abc import Callable
from typing import TypedDict, TypeVar

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.trainer.trainer_utils import EvalPrediction
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from paddle_trainers.data.batching.loaders import Collate, Dataset
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer

Constructor = TypeVar("Constructor", bound=Callable[..., None])


class KwargsAfterModel(TypedDict, total=False):
    criterion: paddle.nn.Layer | None
    args: TrainingArguments | None
    data_collator: Collate | None
    train_dataset: Dataset | None
    eval_dataset: Dataset | dict[str, Dataset] | None
    tokenizer: PretrainedTokenizerBase | TextTokenizer | None
    compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None
    callbacks: list[TrainerCallback] | None
    optimizers: tuple[paddle.optimizer.Optimizer | None, paddle.optimizer.lr.LRScheduler | None]
    preprocess_logits_for_metrics: Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor] | None


class TrainerKwargs(KwargsAfterModel, total=False):
    model: paddle.nn.Layer | None


def shows_trainer_kwargs(constructor: Constructor) -> Constructor:
    """Makes `help()` list those arguments in the place of `**trainer_kwargs`."""
    signature = inspect.signature(constructor)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    passed_on = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(Trainer).parameters.values()
        if parameter.name not in signature.parameters
    ]
    vars(constructor)["__signature__"] = signature.replace(parameters=own + passed_on)
    return constructor
