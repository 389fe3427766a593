"""`export`: a run as files that transformers, peft, llama.cpp or Ollama load."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_trainers.checkpoint import manifest
from paddle_trainers.config.checks import one_of
from paddle_trainers.config.data import PLAIN_PROMPT
from paddle_trainers.console import notice, own_notices, printable
from paddle_trainers.errors import UserError
from paddle_trainers.models.hub import is_hub_name, model_folder
from paddle_trainers.models.weights import GGUF_FILE
from paddle_trainers.storage import PARTIAL_SUFFIX, staged, writing

FORMATS = ("transformers", "peft", "gguf")
DTYPES = ("float32", "float16", "bfloat16", "q8_0")
_OTHER_SPELLINGS = {"fp32": "float32", "f32": "float32", "fp16": "float16", "f16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote.

    Attributes:
        path: What the other program loads: the folder, or the GGUF file in it.
        dtype: The precision of the weights.
        logit_gap: How far rounding the weights to `dtype` moved the logits, as the root mean square of the
            differences on a fixed text of up to 192 tokens. It is 0 if nothing was rounded.
        tuning_effect: How far the tuning moved the logits from the base model's, measured in the same way. It is None
            if nothing was rounded, or if there are no such logits to compare with.
        fallback_reason: Why the weights are float32 and not in the base model's precision, if no `dtype` was given
            and they are.
        prompt_template: The text that you have to put around each prompt, with `{src}` for the prompt. It is None
            if the run had none, or if the export's own templates add it, as those of GGUF do.
    """

    path: Path
    dtype: str
    logit_gap: float
    tuning_effect: float | None
    fallback_reason: str | None
    prompt_template: str | None


@own_notices()
def export(
    run: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    format: str = "transformers",
    dtype: str | None = None,
    revision: str | None = None,
) -> ExportResult:
    """Writes a run into a new folder for another program, with its tokenizer, its chat template and a model card.

    The folder appears whole or not at all. The work is done on the CPU, with one copy of the model in memory.

    Args:
        run: A run's `output_dir` or its name on the Hub, a checkpoint, or any model folder that `load_model` reads.
        to: A folder that is new or empty.
        format: "transformers" writes the whole model, with LoRA merged. "peft" writes a causal language model's LoRA
            weights alone. "gguf" writes a causal language model as model.gguf for llama.cpp, and a Modelfile for
            Ollama.
        dtype: "float32", "float16", "bfloat16", or for GGUF also "q8_0". The default is the base model's precision
            if rounding to that moves the logits by at most a tenth of what the tuning moved them, and otherwise
            float32. A short tuning often fails that test in bfloat16, and keeps far more in float16. If a dtype that
            you name undoes more than a tenth of the tuning, a notice says so. Weights that the run saved in half
            precision stay so. "peft" is always float32.
        revision: The revision of a LoRA run's base model on the Hub, if it is not the one that the run records.

    Raises:
        UserError: If the run is not whole, if the other program would compute the model differently, or if a weight
            is too large for `dtype`.
    """
    if not isinstance(run, str | os.PathLike):
        raise UserError(f"run must be a folder or a name, not {type(run).__name__}. Save a model, and give its folder.")
    dtype = _checked_dtype(format, dtype)
    target = Path(to).expanduser().resolve()
    _check_target(target)
    name = os.fspath(run)
    folder = model_folder(name) if is_hub_name(name) else Path(name).expanduser()
    run_manifest = _verified_manifest(folder)

    from paddle_trainers.api.process_state import as_in_a_new_process
    from paddle_trainers.checkpoint.export import formats
    from paddle_trainers.checkpoint.export.source import ExportSource
    from paddle_trainers.parallel.process import on_the_cpu

    source = ExportSource(folder, run_manifest, revision)
    with as_in_a_new_process(), staged(target) as partial, on_the_cpu():
        partial.mkdir()
        if format == "peft":
            precision = formats.export_peft(source, partial)
        elif format == "gguf":
            precision = formats.export_gguf(source, partial, dtype)
        else:
            precision = formats.export_transformers(source, partial, dtype)
    needs_template = format != "gguf" and source.prompt_template != PLAIN_PROMPT
    return ExportResult(
        path=target / GGUF_FILE if format == "gguf" else target,
        dtype=precision.dtype,
        logit_gap=precision.logit_gap,
        tuning_effect=precision.tuning_effect,
        fallback_reason=precision.fallback_reason,
        prompt_template=source.prompt_template if needs_template else None,
    )


def _checked_dtype(format: str, dtype: str | None) -> str | None:
    one_of(FORMATS)("format", format)
    if dtype is None:
        return None
    spelling = str(dtype).lower()
    dtype = _OTHER_SPELLINGS.get(spelling, spelling)
    one_of(DTYPES)("dtype", dtype)
    if format == "peft" and dtype != "float32":
        raise UserError("An adapter for peft is small, and is written in float32. Remove dtype.")
    if dtype == "q8_0" and format != "gguf":
        raise UserError("The dtype q8_0 is one of GGUF's. Set format to gguf, or choose another dtype.")
    return dtype


def _check_target(target: Path) -> None:
    with writing(target):
        taken = target.exists() and (not target.is_dir() or any(target.iterdir()))
    if taken:
        raise UserError(f"{target} exists and is not an empty folder. Remove it, or export to a new name.")
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.*{PARTIAL_SUFFIX}"):
        notice(f"{printable(str(leftover))} is from an export that has not finished. If that was killed, delete it.")


def _verified_manifest(run: Path) -> dict[str, Any]:
    """Empty for a folder that another program wrote."""
    if not run.is_dir():
        raise UserError(f"There is no folder {run}. Name a run's output_dir, or one of its checkpoints.")
    newest = max(manifest.checkpoint_steps(run), default=None)
    if (run / manifest.MANIFEST).exists():
        run_manifest = manifest.verify(run, optimizer=False)
        step = run_manifest["step"]
        if newest and newest > step:
            notice(f"These are the weights of step {step}, and checkpoint-{newest} is from a later step.")
        return run_manifest
    has_only_checkpoints = newest and not any(run.glob("*config.json"))
    if (run / manifest.SETTINGS_FILE).exists() or has_only_checkpoints:
        instead = f", or name a checkpoint, such as checkpoint-{newest}" if newest else ""
        raise UserError(f"The run in {run} has no whole final weights. Run its command again to finish it{instead}.")
    return {}
