"""Names the job that a verdict is about."""

from pathlib import PurePath

from paddle_trainers.bench.records.runs import MeasuredRun
from paddle_trainers.redaction import redact

BUILTIN_MODEL = "builtin-llama"
BUILTIN_JOB = "the built-in job, a small Llama (not a model or data of yours)"


def job_name(run: MeasuredRun, command: str | None = None) -> str:
    """The command, if that is known. It stays the same from one machine and commit to the next."""
    config = run.record["config"] if run.record else {}
    model = PurePath(str(config.get("model_name_or_path") or "")).name
    if model == BUILTIN_MODEL:
        return BUILTIN_JOB
    if command:
        return redact(command)
    if not model:
        return f"that of {run.source.name}"
    data = PurePath(str(config.get("dataset_name_or_path") or "")).name
    name = f"{model} on {data}" if data else model
    return f"{name}, with LoRA" if config.get("lora") else name
