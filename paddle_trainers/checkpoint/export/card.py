"""An export's README.md, as the Hugging Face Hub shows it. It is for publishing, so it has no paths and no rows."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from huggingface_hub import ModelCardData

from paddle_trainers import __version__
from paddle_trainers.checkpoint.export.precision import Precision
from paddle_trainers.checkpoint.export.source import ExportSource
from paddle_trainers.config.adapters import AdapterSettings
from paddle_trainers.config.data import PLAIN_PROMPT
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.keys import Effect, keys_of, keys_with
from paddle_trainers.config.lora import LoraSettings
from paddle_trainers.config.quantization import QuantizationSettings
from paddle_trainers.config.source_list import sources_in
from paddle_trainers.console import printable
from paddle_trainers.data.io.hub_datasets import is_cached
from paddle_trainers.data.io.locations import dataset_name
from paddle_trainers.errors import UserError
from paddle_trainers.models.hub import folder_at_hand, is_commit, is_hub_name, is_local, split_revision
from paddle_trainers.redaction import redact
from paddle_trainers.run_files import EVALUATIONS_FILE, RESULTS_FILE
from paddle_trainers.storage import read_json_object, write_text

_USAGE = {
    "transformers": "Load this folder with `from_pretrained` of the `Auto` class of its task, in `transformers`.",
    "peft": "Load the base model in `transformers`, and then this folder with `PeftModel.from_pretrained`.",
    "gguf": (
        "In this folder, run it with llama.cpp or with Ollama:\n\n"
        "    llama-cli --model model.gguf\n"
        "    ollama create my-model && ollama run my-model"
    ),
}
_ALWAYS_SHOWN = ("task", "learning_rate", "lr_scheduler", "weight_decay", "max_length", "seed")
_SHOWN_IF_ON = ("warmup_steps", "warmup_ratio", "bf16", "fp16", "load_best_model_at_end")
# The exported tokenizer holds these, so a "/" in them gives no path away.
_OF_THE_TOKENIZER = ("additional_special_tokens", "chat_template_kwargs")
_SPLITS = {"eval": "dev", "test": "test"}
_TIMINGS = ("_runtime", "_per_second")


def write_card(
    source: ExportSource, folder: Path, file_format: str, precision: Precision, limits: Sequence[str] = ()
) -> None:
    sections = {
        "Use": [_USAGE[file_format], *_prompts(source, file_format), *limits],
        "Precision": _precision(precision),
        "Data": _data(source),
        "Settings": _settings(source),
        "Scores": _scores(source, precision),
    }
    paragraphs = [_front_matter(source, file_format), "# Model card", _origin(source)]
    for title, content in sections.items():
        paragraphs += [f"## {title}", *content]
    write_text(folder / "README.md", "\n\n".join(paragraphs) + "\n")


def _front_matter(source: ExportSource, file_format: str) -> str:
    base = _base_on_the_hub(source)
    data = ModelCardData(
        base_model=base,
        base_model_relation=base and ("adapter" if file_format == "peft" else "finetune"),
        library_name=file_format,
        pipeline_tag="text-generation" if source.is_causal_lm else None,
        tags=["paddle-trainers"],
    )
    return f"---\n{data.to_yaml()}\n---"


def _base_on_the_hub(source: ExportSource) -> str | None:
    """A folder that has since moved can look like a name on the Hub, but it has no commit and is not in the cache."""
    base = source.base_name
    if base is None or is_local(base) or not is_hub_name(base):
        return None
    name, revision = split_revision(base)
    return name if is_commit(revision) or folder_at_hand(base) else None


def _origin(source: ExportSource) -> str:
    exported = f"A {_code(source.family.model_type)} model, exported with paddle-trainers {__version__}."
    if source.base_name is None:
        return f"{exported} No base model is recorded."
    name, revision = split_revision(source.base_name)
    if _base_on_the_hub(source):
        base = _code(name) + (f" at revision {_code(revision)}" if revision else "")
    else:
        base = f"the local model {_code(PurePath(name).name)}"
    return f"{exported} It was tuned from {base}. See that model's licence for what you may do with this one."


def _prompts(source: ExportSource, file_format: str) -> list[str]:
    if source.is_task_model:
        return []
    sentences = []
    if source.prompt_template != PLAIN_PROMPT:
        template = _code(json.dumps(source.prompt_template, ensure_ascii=False))
        sentences.append(f"Each prompt takes the place of `{PLAIN_PROMPT}` in {template}.")
    if source.is_causal_lm and source.chat:
        sentences.append("Prompts go through the chat template.")
    elif source.is_causal_lm and source.tokenizer.chat_template:
        sentences.append("It was tuned on plain text. Conversations go through its base model's chat template.")
    elif source.is_causal_lm:
        sentences.append("The model takes one prompt at a time, and no conversation or system message.")
    if file_format == "gguf":
        sentences.append("The templates in the GGUF file and the Modelfile see to that.")
    return [" ".join(sentences)] if sentences else []


def _precision(precision: Precision) -> list[str]:
    sentences = [f"The weights are {precision.dtype}."]
    if precision.logit_gap:
        sentences.append(f"Rounding them moved the logits by {precision.logit_gap:.2g} (root mean square).")
    if precision.logit_gap and precision.tuning_effect is not None:
        sentences.append(f"On the same text, the tuning moved them by {precision.tuning_effect:.2g}.")
    return [" ".join(sentences)]


def _data(source: ExportSource) -> list[str]:
    try:
        sources = sources_in(source.settings.get("dataset_name_or_path"))
    except UserError:  # a script's own arguments may hold anything under that name
        sources = []
    trained = [each for each in sources if each.only_split in ("", "train") and each.weight != 0]
    names = ", ".join(_code(_data_name(each.path)) for each in trained)
    rows = source.manifest.get("run", {}).get("train_rows")
    amount = f"{rows:,} rows" if rows else "rows"
    if names:
        return [f"It was trained on {amount} of {names}."]
    return [f"It was trained on {amount} that a program supplied." if source.settings else "Not recorded."]


def _data_name(path: str) -> str:
    """Only a path's last part. A relative path can look like a name on the Hub, but it is not in the cache."""
    dataset = dataset_name(path)
    if dataset and not dataset.is_local and is_cached(dataset):
        return path
    return PurePath(redact(path)).name or path


def _settings(source: ExportSource) -> list[str]:
    if not source.settings:
        return ["Not recorded."]
    settings = source.settings
    declared = keys_with(FinetuneSettings, Effect.CHANGES_TRAINING | Effect.REFUSES_RESUME)
    for group in (LoraSettings, AdapterSettings, QuantizationSettings):
        declared |= keys_of(group)
    ours = [key for key in declared.values() if key.help]  # PaddleNLP has the defaults of the others
    names = [
        *_ALWAYS_SHOWN,
        *(name for name in (*_SHOWN_IF_ON, *_OF_THE_TOKENIZER) if settings.get(name)),
        *(["lora", "lora_rank"] if settings.get("lora") else []),
        *(key.name for key in ours if settings.get(key.name, key.default) != key.default),
    ]
    values = {
        "steps": source.manifest["step"],
        "rows per step": source.manifest.get("run", {}).get("global_batch_size"),
        **{name: settings.get(name) for name in names},
    }
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in values.items() if value is not None}
    without_paths = {name: text for name, text in texts.items() if "/" not in text or name in _OF_THE_TOKENIZER}
    rows = [(name, _code(redact(text))) for name, text in without_paths.items()]
    return [_table(("Setting", "Value"), rows)]


def _scores(source: ExportSource, precision: Precision) -> list[str]:
    """Only a run's own evaluations of its final weights say how they were measured. A checkpoint has none."""
    results_file = source.folder / RESULTS_FILE
    evaluations_file = source.folder / EVALUATIONS_FILE
    if not (source.manifest and results_file.exists() and evaluations_file.exists()):
        return ["None were recorded for these weights."]
    evaluations = read_json_object(evaluations_file)
    rows = []
    for name, value in read_json_object(results_file).items():
        split, _, metric = name.partition("_")
        is_score = split in _SPLITS and isinstance(value, int | float) and not name.endswith(_TIMINGS)
        if is_score and evaluations.get(split, {}).get("quantization") == "off":
            rows.append((_SPLITS[split], _code(metric), f"{value:.4f}"))
    if not rows:
        return ["None were recorded for these weights without quantization."]
    table = _table(("Split", "Metric", "Score"), rows)
    if precision.logit_gap:
        return [f"These were measured before the weights were rounded to {precision.dtype}.", table]
    return [table]


def _code(text: str) -> str:
    """Users' text as a code span, in which Markdown and HTML mean nothing."""
    text = printable(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
