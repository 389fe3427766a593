"""Readies a model that a script written for PaddleNLP's own trainer has wrapped for LoRA or for prefix tuning."""

from paddle_trainers.framework import nn

# isort: split
from paddlenlp.peft import LoKrModel, ReFTModel, VeRAModel
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.adapters.lora import is_base_weight
from paddle_trainers.adapters.wrappers import has_prefix, is_stacked, is_wrapper, let_prefix_take_a_cache, unwrapped
from paddle_trainers.checkpoint.adapters import lora_folder, prefix_folder
from paddle_trainers.checkpoint.adapters.lora_files import BASE_ATTRIBUTES
from paddle_trainers.checkpoint.digest import digest_of_frozen
from paddle_trainers.config.inherited import has_paddlenlp_checkpoints, model_parallel_mode
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.models.tensors import all_weights


def prepare_wrapper(model: nn.Layer, args: TrainingArguments, settings: TrainerSettings) -> None:
    """Leaves a model without a wrapper as it is."""
    if isinstance(model, LoKrModel | ReFTModel | VeRAModel):
        notice(
            f"A {type(model).__name__} trains and resumes, but nothing else loads what the trainer saves of it. Keep "
            "the result with model.save_pretrained(folder)."
        )
    if not is_wrapper(model):
        return
    if has_prefix(model):
        if settings.neftune:
            raise UserError("neftune needs a model that takes embeddings, and prefix tuning takes ids. Remove it.")
        let_prefix_take_a_cache(model)
    if model.training:  # as a new wrapper is, also around a model in evaluation mode
        model.train()
    if is_stacked(model):
        notice(
            f"This {type(model).__name__} holds other LoRA weights or adapters too. It trains and resumes, but "
            "load_model, generate and export cannot rebuild it from what the trainer saves."
        )
    elif not model_parallel_mode(args):
        _note_base(model)
    elif has_prefix(model) and not has_paddlenlp_checkpoints(args):
        notice(
            f"Under {model_parallel_mode(args)} a prefix trains and resumes, but nothing else loads what the trainer "
            "saves of it. Set paddlenlp_checkpoints, or keep the result with model.save_pretrained(folder)."
        )


def _note_base(wrapper: nn.Layer) -> None:
    """The saved weights add to a model that their folder has to name."""
    model = unwrapped(wrapper)
    is_on_lora = has_prefix(wrapper) and not all(map(is_base_weight, all_weights(model)))
    if not is_on_lora:  # the prefix's folder does not hold such LoRA weights, so their base is not its own
        for name in BASE_ATTRIBUTES:
            setattr(wrapper, name, getattr(wrapper, name, None) or getattr(model, name, None))
        wrapper.base_digest = wrapper.base_digest or digest_of_frozen(model)

    named_by_user = None if has_prefix(wrapper) else wrapper.lora_config.base_model_name_or_path
    if not (named_by_user or getattr(wrapper, "base_name", None)):
        file = prefix_folder.CONFIG_FILE if has_prefix(wrapper) else lora_folder.CONFIG_FILE
        notice(
            f"It is not known which folder holds the model inside this {type(wrapper).__name__}. To use the result "
            f"with generate or load_model, set base_model_name_or_path in its {file}."
        )
