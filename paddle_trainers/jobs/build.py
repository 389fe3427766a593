"""From a run's settings to its trainer."""

from collections.abc import Callable
from dataclasses import dataclass

from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.data.batching.loaders import Dataset
from paddle_trainers.jobs.inputs import JobInputs
from paddle_trainers.jobs.labelled import labelled_inputs
from paddle_trainers.jobs.language_model import causal_lm_inputs, seq2seq_inputs
from paddle_trainers.jobs.memory.check import check_memory
from paddle_trainers.jobs.model_sources import adapters_digest
from paddle_trainers.jobs.preferences import preference_inputs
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


def build_job(args: FinetuneArguments) -> FinetuneJob:
    recipe = RECIPES[args.task]
    inputs = recipe.inputs(args)
    check_memory(args, inputs)
    model = inputs.load_model()
    model.adapters_digest = adapters_digest(args)
    trainer_type = recipe.trainer if adapters_of(model) is None else recipe.adapter_trainer
    trainer = trainer_type(
        model=model,
        args=args,
        tokenizer=inputs.tokenizer,
        data_collator=inputs.collator,
        train_dataset=inputs.datasets.get("train"),
        eval_dataset=inputs.datasets.get("dev"),
    )
    trainer.do_generation = args.eval_with_do_generation
    if "test" in inputs.datasets:
        trainer.later_datasets = [inputs.datasets["test"]]
    if inputs.prepare_trainer:
        inputs.prepare_trainer(trainer)
    return FinetuneJob(trainer, inputs.datasets.get("test"))
