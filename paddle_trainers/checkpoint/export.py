"""Writes a model as transformers reads it, and its LoRA weights as peft reads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory

from paddle_trainers.adapters.manage import keep_only_lora
from paddle_trainers.adapters.merge import merge_lora
from paddle_trainers.checkpoint import manifest
from paddle_trainers.checkpoint.adapters.peft_files import write_peft
from paddle_trainers.checkpoint.loading import load_expanded, load_model
from paddle_trainers.checkpoint.model_folders import (
    base_model_of,
    config_of,
    find_model,
    recorded_quantization,
    tokenizer_folder,
)
from paddle_trainers.checkpoint.task_layout import HEAD_FILE, torch_class_name, torch_head_layers, torch_head_names
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.quantization import Quantization
from paddle_trainers.config.tasks import PROBLEM_TYPES
from paddle_trainers.console import notice, printable
from paddle_trainers.data.text.prompts import stop_ids
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.config import stored_quantization
from paddle_trainers.models.families import family_of, family_of_model
from paddle_trainers.models.family import LM_HEAD_WEIGHT, ExportedWeight
from paddle_trainers.models.frozen.layers import quantization_of
from paddle_trainers.models.head_spec import describe_heads, write_pooling
from paddle_trainers.models.hub import at_revision
from paddle_trainers.models.tensors import peek, to_array, unique_weights
from paddle_trainers.models.weights import GENERATION_CONFIG_FILE, MODEL_FILES, write_weights
from paddle_trainers.runners.task_model import TaskModel
from paddle_trainers.storage import read_json_object, write_json

SHARD_BYTES = 4 * 2**30


def export_run(
    run: Path, folder: Path, *, adapter: bool = False, chat: bool | None = None, revision: str | None = None
) -> None:
    """Writes a run into `folder` with its tokenizer: for transformers with LoRA merged, or its `adapter` for peft.

    `chat` says whether the run's rows went through a chat template, if that is known.
    """
    name = at_revision(run, revision)
    settings = config_of(name)
    family = family_of(settings)
    is_causal_lm = family.is_decoder and not family.is_task_model(settings)
    has_base_model = base_model_of(run) is not None
    if adapter and not has_base_model:
        raise UserError(f"{run} holds full weights, so it has no adapter to write. Remove --adapter.")
    if adapter and not is_causal_lm:
        raise UserError("Only a causal language model's adapter can be written for peft. Remove --adapter to merge it.")
    family.check_exportable(settings)

    tokenizer = TextTokenizer.from_folder(tokenizer_folder(name))
    if adapter:
        model = load_model(name, frozen=True)  # in no more memory than it was trained in
    else:
        # In half precision, the sum of a weight and its LoRA term would lose the term's small values.
        model = load_expanded(name, "float32" if has_base_model else _stored_dtype(run))
    keep_only_lora(model)
    tokenizer.save_pretrained(folder)
    if is_causal_lm:
        token_ids = _generation_token_ids(tokenizer, chat)
    elif family.is_decoder:
        token_ids = {"pad_token_id": tokenizer.pad_id}  # by which transformers finds a row's last token
    else:
        token_ids = {}

    if adapter:
        write_peft(model, folder)
        _mention_base_run(str(model.base_name))
        _mention_base_format(quantization_of(model))
    else:
        merge_lora(model)
        _mention_quantization(name)
        write_transformers(model, folder, token_ids)
    if is_causal_lm:
        write_json(folder / GENERATION_CONFIG_FILE, token_ids)


def _mention_base_run(base_name: str) -> None:
    if (Path(base_name) / manifest.MANIFEST).exists():
        notice(f"The adapter's base model is the run {printable(base_name)}. Export that too, for peft to load.")


def _mention_base_format(quantization: Quantization | None) -> None:
    if quantization:
        notice(
            f"The run trained on a quantized base ({quantization}), which peft's files do not record. Load the base "
            "in that format to get the run's own outputs."
        )


def _mention_quantization(name: str) -> None:
    folder, base_name = find_model(name)
    base = folder if base_name is None else find_model(base_name)[0]
    trained_with = recorded_quantization(folder)
    if stored_quantization(base):
        notice(f"{printable(str(base))} holds only NF4 weights, so the export has their values in float32.")
    elif trained_with:
        notice(
            f"The run trained on a quantized base ({trained_with}). Its LoRA is merged into the unquantized base, so "
            "the export's outputs differ a little from the run's."
        )


def _stored_dtype(run: Path) -> str:
    dtype = read_json_object(run / "config.json").get("dtype")
    return dtype if dtype in ("float16", "bfloat16") else "float32"


def _generation_token_ids(tokenizer: TextTokenizer, chat: bool | None) -> dict[str, Any]:
    """With the tokens that end an answer here, so that it ends at the same place in transformers."""
    if chat is None:
        chat = tokenizer.chat_template is not None
    stops = stop_ids(DataSettings(), tokenizer, chat=chat)
    bos_token = tokenizer.special_tokens.get("bos_token")
    return {
        "bos_token_id": tokenizer.backend.token_to_id(bos_token) if bos_token else None,
        "eos_token_id": stops[0] if len(stops) == 1 else list(stops),
        "pad_token_id": tokenizer.pad_id,
    }


def write_transformers(model: paddle.nn.Layer, folder: Path, token_ids: Mapping[str, Any] | None = None) -> None:
    """The weights and config.json of any model that `load_model` gives. `token_ids` win over those of its config.

    Of a task model's heads, the active one is written.
    """
    family = family_of_model(model)
    config = model.config
    family.check_exportable(config.to_dict())
    if isinstance(model, TaskModel):
        architecture = torch_class_name(model)
        weights = _task_model_weights(model, architecture)
        tied = config.tie_word_embeddings if model.lm_head is None else LM_HEAD_WEIGHT not in unique_weights(model)
        task_settings = _task_settings(model)
        _write_head_files(model, folder)
    else:
        architecture = family.architecture
        weights = family.to_torch_layout(unique_weights(model), architecture)
        tied = LM_HEAD_WEIGHT not in weights
        task_settings = {}
    _write_shards(weights, folder)

    settings = {"architectures": [architecture], **family.torch_settings(config, tied), "torch_dtype": config.dtype}
    write_json(folder / "config.json", {**settings, **task_settings, **(token_ids or {})})
    generation_settings = family.generation_settings(config)
    if generation_settings:
        write_json(folder / GENERATION_CONFIG_FILE, generation_settings)


def _write_shards(weights: dict[str, ExportedWeight], folder: Path) -> None:
    """A file at a time, since transposing and writing each make a copy."""
    split = split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda weight: int(weight.tensor.size) * weight.tensor.element_size(),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for filename, names in split.filename_to_tensors.items():
        arrays = {}
        for name in names:
            array = peek(weights[name].tensor)
            arrays[name] = array.T if weights[name].transposed else array
        write_weights(folder / filename, arrays, "pt")
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / f"{MODEL_FILES[0]}.index.json", index)


def _task_model_weights(model: TaskModel, architecture: str) -> dict[str, ExportedWeight]:
    """The weights that this class of transformers has."""
    family = family_of_model(model)
    weights = unique_weights(model)
    kept = {name: tensor for name, tensor in weights.items() if name.startswith(f"{family.backbone_name}.")}
    if family.is_encoder:
        # Only the backbone's own class keeps the pooler. Where a classifier has one, it is the head's first layer.
        keeps_pooler = architecture == f"{family.class_prefix}Model" and model.backbone.pooler.is_trained
        kept = {name: tensor for name, tensor in kept.items() if keeps_pooler or ".pooler." not in name}
    if model.lm_head is not None and architecture == family.architecture and LM_HEAD_WEIGHT in weights:
        kept[LM_HEAD_WEIGHT] = weights[LM_HEAD_WEIGHT]

    exported = family.to_torch_layout(kept, architecture)
    for name, torch_name in torch_head_names(model).items():
        exported[torch_name] = ExportedWeight(weights[name], transposed=weights[name].ndim == 2)
    return exported


def _task_settings(model: TaskModel) -> dict[str, Any]:
    """What a task model adds to its family's part of config.json."""
    settings: dict[str, Any] = {}
    if model.causal:
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            settings[key] = getattr(model.config, key)
    if not model.heads:
        return settings
    spec = model.head.spec
    settings["task_head"] = describe_heads({model.active_head: spec}, model.active_head)
    if spec.kind in (*PROBLEM_TYPES, "tagging"):
        labels = spec.labels or ("LABEL_0",)
        settings["id2label"] = dict(enumerate(labels))
        settings["label2id"] = {label: number for number, label in enumerate(labels)}
        settings["problem_type"] = PROBLEM_TYPES.get(spec.kind)
    return settings


def _write_head_files(model: TaskModel, folder: Path) -> None:
    """For a head that transformers has no class for."""
    if torch_head_layers(model) is None:
        weights = unique_weights(model)
        names = [name for name in weights if name.startswith(f"heads.{model.active_head}.")]
        write_weights(folder / HEAD_FILE, {name: to_array(weights[name]) for name in names})
        notice(f"transformers has no class for this head, so it loads the backbone. The head is {HEAD_FILE}.")
    if model.heads and model.head.spec.kind == "embedding":
        write_pooling(folder, model.head.spec.pooling, model.config.hidden_size)
