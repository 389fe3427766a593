"""One function for each format. Each refuses what it cannot write before it loads any weights."""

from pathlib import Path
from typing import Any

from paddle_trainers.adapters.manage import keep_only_lora
from paddle_trainers.checkpoint.adapters.peft_files import write_peft
from paddle_trainers.checkpoint.export import transformers_files
from paddle_trainers.checkpoint.export.card import write_card
from paddle_trainers.checkpoint.export.llama_cpp import gguf_file
from paddle_trainers.checkpoint.export.llama_cpp.architecture import Architecture
from paddle_trainers.checkpoint.export.llama_cpp.modelfile import Modelfile
from paddle_trainers.checkpoint.export.llama_cpp.prompts import PromptLayout
from paddle_trainers.checkpoint.export.llama_cpp.vocabulary import Vocabulary
from paddle_trainers.checkpoint.export.precision import Precision, rounded_model
from paddle_trainers.checkpoint.export.source import ExportSource
from paddle_trainers.checkpoint.loading import load_model
from paddle_trainers.checkpoint.manifest import MANIFEST
from paddle_trainers.checkpoint.model_folders import recorded_quantization
from paddle_trainers.console import notice, printable
from paddle_trainers.errors import UserError
from paddle_trainers.models.config import stored_quantization
from paddle_trainers.models.frozen.layers import quantization_of
from paddle_trainers.models.weights import GENERATION_CONFIG_FILE
from paddle_trainers.storage import write_json, write_text


def export_transformers(source: ExportSource, folder: Path, dtype: str | None) -> Precision:
    source.family.check_exportable(source.config)
    source.tokenizer.save_pretrained(folder)
    token_ids = _token_ids(source)
    stored = source.stored_dtype
    if stored != "float32" and dtype in (None, stored):
        model = source.merged_model(stored)
        precision = Precision(stored)
    else:
        model, precision = rounded_model(source, dtype, transformers_files.rounded)
    _mention_quantization(source)
    transformers_files.write_transformers(model, folder, token_ids, precision.dtype)
    if source.is_causal_lm:
        write_json(folder / GENERATION_CONFIG_FILE, token_ids)
    write_card(source, folder, "transformers", precision)
    return precision


def export_peft(source: ExportSource, folder: Path) -> Precision:
    instead = "Export it in the format transformers instead."
    if source.adapted_model is None:
        raise UserError(f"{source.folder} holds full weights, so it has no adapter to write. {instead}")
    if not source.is_causal_lm:
        raise UserError(f"Only a causal language model's adapter can be written for peft. {instead}")
    source.family.check_exportable(source.config)
    source.tokenizer.save_pretrained(folder)
    write_json(folder / GENERATION_CONFIG_FILE, _token_ids(source))
    model = load_model(source.name, frozen=True)  # in no more memory than it was trained in
    keep_only_lora(model)
    write_peft(model, folder)
    base_name = str(model.base_name)
    if (Path(base_name) / MANIFEST).exists():
        notice(f"The adapter's base model is the run {printable(base_name)}. Export that too, for peft to load.")
    if quantization_of(model):
        notice(
            f"The run trained on a quantized base ({quantization_of(model)}), which peft's files do not record. Load "
            "the base in that format to get the run's own outputs."
        )
    write_card(source, folder, "peft", Precision())
    return Precision()


def export_gguf(source: ExportSource, folder: Path, dtype: str | None) -> Precision:
    architecture = Architecture(source)
    layout = PromptLayout(source)
    vocabulary = Vocabulary(source, layout)
    modelfile = Modelfile(layout, vocabulary)
    model, precision = rounded_model(source, dtype, gguf_file.rounded)
    _mention_quantization(source)
    gguf_file.write_gguf(model, folder, architecture, vocabulary, precision.dtype)
    write_text(folder / "Modelfile", modelfile.text)
    limits = [*architecture.limits, *vocabulary.limits, *modelfile.limits]
    for limit in limits:
        notice(limit)
    write_card(source, folder, "gguf", precision, limits)
    return precision


def _token_ids(source: ExportSource) -> dict[str, Any]:
    """With the tokens that end an answer here, so that it ends at the same place in transformers."""
    tokenizer = source.tokenizer
    if not source.family.is_decoder:
        return {}
    if source.is_task_model:
        return {"pad_token_id": tokenizer.pad_id}  # by which transformers finds a row's last token
    stops = source.stop_ids
    bos_token = tokenizer.special_tokens.get("bos_token")
    return {
        "bos_token_id": tokenizer.backend.token_to_id(bos_token) if bos_token else None,
        "eos_token_id": stops[0] if len(stops) == 1 else list(stops),
        "pad_token_id": tokenizer.pad_id,
    }


def _mention_quantization(source: ExportSource) -> None:
    weights = source.base_folder if source.adapted_model else source.folder
    trained_with = recorded_quantization(source.folder)
    if weights and stored_quantization(weights):
        notice(f"{printable(str(weights))} holds only NF4 weights, so the export has their expanded values.")
    elif trained_with:
        notice(
            f"The run trained on a quantized base ({trained_with}). Its LoRA is merged into the unquantized base, so "
            "the export's outputs differ a little from the run's."
        )
