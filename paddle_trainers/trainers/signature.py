"""The arguments of PaddleNLP's Trainer, which every public trainer takes and passes on."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import TypedDict, TypeVar

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.trainer.trainer_utils import EvalPrediction
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from paddle_trainers.data.batching.loaders import Collate, Dataset
from paddle_trainers.data.io.memory import Data
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.trainers.arguments import FinetuneArguments

Constructor = TypeVar("Constructor", bound=Callable[..., None])

# For the arguments of the trainers of transformers and TRL.
_ADVICE = {
    "processing_class": "Here that is tokenizer.",
    "peft_config": "Set lora in FinetuneArguments, or call add_lora(model).",
    "ref_model": "The reference is the model as it is given.",
    "formatting_func": "Set prompt_template or chat_template in FinetuneArguments.",
}


class KwargsAfterModel(TypedDict, total=False):
    criterion: paddle.nn.Layer | None
    args: TrainingArguments | None
    data_collator: Collate | None
    train_dataset: Dataset | Data | None
    eval_dataset: Dataset | Data | None
    tokenizer: PretrainedTokenizerBase | TextTokenizer | str | os.PathLike[str] | None
    compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None
    callbacks: list[TrainerCallback] | None
    optimizers: tuple[paddle.optimizer.Optimizer | None, paddle.optimizer.lr.LRScheduler | None]
    preprocess_logits_for_metrics: Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor] | None


class TrainerKwargs(KwargsAfterModel, total=False):
    model: paddle.nn.Layer | None


def check_trainer_kwargs(trainer: str, given: Mapping[str, object]) -> None:
    known = list(TrainerKwargs.__annotations__)
    for name in given:
        if name not in known:
            is_key = name in FinetuneArguments.__dataclass_fields__
            advice = f"Pass it as args=FinetuneArguments({name}=...)." if is_key else _ADVICE.get(name)
            advice = advice or f"{nearest(name, known)} It takes {', '.join(known)}.".lstrip()
            raise UserError(f"{trainer} takes no {name}. {advice}")
    args = given.get("args")
    if not isinstance(args, TrainingArguments | None):
        raise UserError(f"args is a {type(args).__name__}. Pass args=FinetuneArguments(output_dir=..., ...).")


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
