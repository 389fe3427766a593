"""From a run's settings to its trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import TrainerCallback

from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.data.batching.loaders import Dataset
from paddle_trainers.jobs.inputs import JobInputs, check_watched_metric
from paddle_trainers.jobs.labelled import labelled_inputs
from paddle_trainers.jobs.language_model import causal_lm_inputs, seq2seq_inputs
from paddle_trainers.jobs.memory.check import check_memory
from paddle_trainers.jobs.model_sources import adapters_digest
from paddle_trainers.jobs.preferences import preference_inputs
from paddle_trainers.jobs.run_template import notice_missing_template
from paddle_trainers.tasks.metric_function import MetricFunction
from paddle_trainers.trainers.adapter import AdapterTrainer, Seq2SeqAdapterTrainer
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.llama import LlamaTrainer
from paddle_trainers.trainers.preferences import DPOAdapterTrainer, DPOTrainer, KTOAdapterTrainer, KTOTrainer
from paddle_trainers.trainers.seq2seq import Seq2SeqTrainer
from paddle_trainers.trainers.task import TaskTrainer


@dataclass(frozen=True)
class Recipe:
    inputs: Callable[[FinetuneArguments], JobInputs]
    trainer: type[BaseTrainer]
    adapter_trainer: type[AdapterTrainer]  # for a model with named adapters


_LABELLED = Recipe(labelled_inputs, TaskTrainer, AdapterTrainer)
# For each value of the key `task`.
RECIPES = {
    "causal_lm": Recipe(causal_lm_inputs, LlamaTrainer, AdapterTrainer),
    "seq2seq": Recipe(seq2seq_inputs, Seq2SeqTrainer, Seq2SeqAdapterTrainer),
    "dpo": Recipe(preference_inputs, DPOTrainer, DPOAdapterTrainer),
    "kto": Recipe(preference_inputs, KTOTrainer, KTOAdapterTrainer),
    "classification": _LABELLED,
    "reranker": _LABELLED,
    "embedding": _LABELLED,
    "span_qa": _LABELLED,
}


@dataclass
class FinetuneJob:
    trainer: BaseTrainer
    test_dataset: Dataset | None


@dataclass(frozen=True)
class Hooks:
    """The code that a program adds to a run."""

    callbacks: Sequence[TrainerCallback] = ()
    metric_function: MetricFunction | None = None


NO_HOOKS: Hooks = Hooks()


def read_inputs(args: FinetuneArguments, hooks: Hooks) -> JobInputs:
    inputs = RECIPES[args.task].inputs(args)
    notice_missing_template(args)
    if hooks.metric_function is None:  # whose names show only once it has run
        check_watched_metric(args, inputs.metrics)
    return inputs


def build_job(args: FinetuneArguments, hooks: Hooks = NO_HOOKS) -> FinetuneJob:
    recipe = RECIPES[args.task]
    inputs = read_inputs(args, hooks)
    check_memory(args, inputs)
    model = inputs.load_model()
    model.adapters_digest = adapters_digest(args)
    args.are_applied = True
    trainer_type = recipe.trainer if adapters_of(model) is None else recipe.adapter_trainer
    trainer = trainer_type(
        model=model,
        args=args,
        tokenizer=inputs.tokenizer,
        data_collator=inputs.collator,
        train_dataset=inputs.datasets.get("train"),
        eval_dataset=inputs.datasets.get("dev"),
        callbacks=list(hooks.callbacks),
    )
    trainer.metric_function = hooks.metric_function
    trainer.do_generation = args.eval_with_do_generation
    if "test" in inputs.datasets:
        trainer.later_datasets = [inputs.datasets["test"]]
    if inputs.prepare_trainer:
        inputs.prepare_trainer(trainer)
    return FinetuneJob(trainer, inputs.datasets.get("test"))
