"""The inputs of `task=dpo` and `task=kto`. The data is read and checked before the model loads."""

from functools import partial

from paddle_trainers.config.preferences import loss_name
from paddle_trainers.console import notice
from paddle_trainers.data.batching.answers import PairCollator, UnpairedCollator
from paddle_trainers.jobs.inputs import JobInputs, model_name
from paddle_trainers.jobs.language_model import decoder_inputs
from paddle_trainers.models.hub import model_folder
from paddle_trainers.tasks.preferences.base import PreferenceTask
from paddle_trainers.tasks.preferences.dpo import pair_means
from paddle_trainers.tasks.preferences.kto import KTO_SCORES
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.base import BaseTrainer


def preference_inputs(args: FinetuneArguments) -> JobInputs:
    is_paired = args.task == "dpo"
    scores = [*pair_means(loss_name(args.task, args.loss_type)), "sft_loss"] if is_paired else KTO_SCORES
    inputs = decoder_inputs(args, PairCollator if is_paired else UnpairedCollator, ["loss", *scores])
    inputs.prepare_trainer = partial(_take_reference_of_run, args)
    return inputs


def _take_reference_of_run(args: FinetuneArguments, trainer: BaseTrainer) -> None:
    """A training's reference is the model that it starts from. A finished run is evaluated against its own."""
    task = trainer.task
    assert isinstance(task, PreferenceTask)
    if args.do_train or not task.uses_reference:
        return
    task.reference.take_from_run(model_folder(args.lora_path or model_name(args), weights=False))
    if not task.reference.log_probs:
        notice("The model is no preference run, so it is its own reference, and every reward is 0.")
