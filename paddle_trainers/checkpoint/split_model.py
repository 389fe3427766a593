"""Loads one rank's part of a model, for PaddleNLP's tensor and pipeline parallelism."""

from collections.abc import Iterator
from pathlib import Path

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp import transformers
from paddlenlp.trainer import TrainingArguments
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.model_utils import dtype_guard

from paddle_trainers.checkpoint.loading import checked_weights
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import read_model_config
from paddle_trainers.models.families import family_of
from paddle_trainers.models.family import LM_HEAD_WEIGHT, ModelFamily
from paddle_trainers.models.hub import at_revision, model_folder
from paddle_trainers.models.tensors import fill
from paddle_trainers.models.weights import NamedArray

# The arguments of the trainer that the model's config needs too.
_CONFIG_KEYS = (
    "tensor_parallel_degree",
    "tensor_parallel_rank",
    "pipeline_parallel_degree",
    "sequence_parallel",
    "fuse_sequence_parallel_allreduce",
    "recompute",
    "refined_recompute",
    "use_flash_attention",
)
_ADVICE = "Only its own classes can be split by tensor or pipeline parallelism. Use data parallelism or sharding."


def load_part(args: TrainingArguments, dtype: str) -> PretrainedModel:
    """This rank's layers and slices of the model, cut by PaddleNLP's rules, with every weight accounted for.

    PaddleNLP's own loader does not slice Hugging Face weights, and leaves a pipeline's layers random on them.
    """
    folder = model_folder(at_revision(args.model_name_or_path, args.revision), weights=args.continue_training)
    settings = read_model_config(folder)
    family = family_of(settings)
    family.check_loadable(folder, with_heads=False, pretrained=args.continue_training)
    model_class = _model_class(family, folder, pipeline=args.pipeline_parallel_degree > 1)

    overrides = {key: getattr(args, key) for key in _CONFIG_KEYS}
    overrides["dtype"] = dtype
    overrides["seq_length"] = args.max_length
    overrides["tensor_parallel_output"] = False  # The loss and the accuracy take each token's whole row of logits.
    config = family.paddle_config(settings, folder, overrides)
    if not isinstance(config, model_class.config_class):
        raise UserError(
            f"{folder} holds a {family.model_type!r} model with a feature that PaddleNLP's class lacks, such as a "
            f"sliding window or a head_dim of its own. {_ADVICE}"
        )
    _check_sizes(config, folder)
    with dtype_guard(dtype):
        model = model_class(config)
    if args.continue_training:
        _fill_part(model, _whole_weights(family, folder, config), config, folder)
    return model


def _model_class(family: ModelFamily, folder: Path, *, pipeline: bool) -> type[PretrainedModel]:
    suffix = "ForCausalLMPipe" if pipeline else "ForCausalLM"
    prefix = family.model_class().__name__.removesuffix("ForCausalLM")
    model_class = getattr(transformers, prefix + suffix, None)
    if model_class is None:
        raise UserError(
            f"{folder} holds a {family.model_type!r} model, for which PaddleNLP has no {suffix} class. {_ADVICE}"
        )
    return model_class


def _check_sizes(config: PretrainedConfig, folder: Path) -> None:
    ranks = config.tensor_parallel_degree
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if ranks > 1 and getattr(config, key) % ranks:
            raise UserError(
                f"tensor_parallel_degree={ranks} does not divide the {key} of {folder}, which is "
                f"{getattr(config, key)}. Choose a degree that does, or use sharding."
            )
    if config.pipeline_parallel_degree > config.num_hidden_layers:
        raise UserError(
            f"pipeline_parallel_degree={config.pipeline_parallel_degree} is more than the {config.num_hidden_layers} "
            f"layers of {folder}. Lower it."
        )


def _whole_weights(family: ModelFamily, folder: Path, config: PretrainedConfig) -> Iterator[NamedArray]:
    for name, array in family.read_weights(checked_weights(folder), config):
        yield name, array
        if config.tie_word_embeddings and name.endswith("embed_tokens.weight"):
            yield LM_HEAD_WEIGHT, array  # a pipeline's last stage has its own copy


def _fill_part(model: PretrainedModel, arrays: Iterator[NamedArray], config: PretrainedConfig, folder: Path) -> None:
    targets = model.state_dict()
    slicers = {}
    if config.tensor_parallel_degree > 1:
        slicers = model.get_tensor_parallel_convert_actions(config, list(targets), ignore_error=True)

    def own_slices() -> Iterator[NamedArray]:
        for name, array in arrays:
            if name in targets:
                yield name, slicers[name](array) if name in slicers else array

    fill(targets, own_slices(), folder)
