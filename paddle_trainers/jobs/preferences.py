"""The inputs of `task=dpo` and `task=kto`. The data is read and checked before the model loads."""

from functools import partial

from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.preferences import loss_name
from paddle_trainers.console import notice
from paddle_trainers.data.batching.answers import PairCollator, UnpairedCollator
from paddle_trainers.data.build import build_splits
from paddle_trainers.data.preferences.builder import PreferenceBuilder
from paddle_trainers.data.preferences.dataset import PreferenceDataset
from paddle_trainers.data.text.dataset import TokenDataset
from paddle_trainers.data.text.prompts import stop_ids
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.jobs.inputs import JobInputs, check_watched_metric, model_name, wanted_splits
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
    check_watched_metric(args, ["loss", *scores])

    def collator(pad_id: int, max_length: int) -> PairCollator | UnpairedCollator:
        return PairCollator(pad_id) if is_paired else UnpairedCollator(pad_id, max_length)

    inputs = decoder_inputs(args, partial(_datasets, args), collator)
    inputs.prepare_trainer = partial(_take_reference_of_run, args)
    return inputs


def _datasets(args: FinetuneArguments, settings: DataSettings, tokenizer: TextTokenizer) -> dict[str, TokenDataset]:
    builder = PreferenceBuilder(settings, tokenizer, args.task, args.max_pair_length)
    return {
        name: PreferenceDataset(split.store, split.rows, stop_ids(settings, tokenizer, chat=split.store.facts["chat"]))
        for name, split in build_splits(builder, wanted_splits(args), args.seed).items()
    }


def _take_reference_of_run(args: FinetuneArguments, trainer: BaseTrainer) -> None:
    """A training's reference is the model that it starts from. A finished run is evaluated against its own."""
    task = trainer.task
    assert isinstance(task, PreferenceTask)
    if args.do_train or not task.uses_reference:
        return
    task.reference.take_from_run(model_folder(args.lora_path or model_name(args), weights=False))
    if not task.reference.log_probs:
        notice("The model is no preference run, so it is its own reference, and every reward is 0.")
