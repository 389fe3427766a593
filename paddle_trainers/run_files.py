"""The names that a run uses in its `output_dir`. Every other name there is the user's."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

MANIFEST = "manifest.json"
LOG_FILE = "metrics.jsonl"
RESULTS_FILE = "all_results.json"
EVALUATIONS_FILE = "evaluations.json"
BENCHMARK_FILE = "benchmark.json"
FUSION_FILE = "fusion_attention.json"
MODEL_CONFIG_FILE = "config.json"
REFERENCE_FILE = "reference_log_probs.npz"

IN_PROGRESS = "in-progress"  # the outputs of a training that has yet to replace the folder's result
BENCHMARK_FOLDER = "benchmark"  # the outputs of a benchmark, where the folder holds a run
GUEST_FOLDER = "other-evaluations"  # those of a trainer in Python that had no part in the folder's run
EARLIER_PREFIX = "earlier-"  # what a later training moved out of its way

# What an evaluation writes of each row.
RECORDS = ("generated_output.json", "eval*_output.json", "test*_output.json", FUSION_FILE)
SCORES = (*RECORDS, RESULTS_FILE, EVALUATIONS_FILE, "report.html")
# What a run says about its weights. The log comes last, since it is moved last.
OUTPUTS = (*SCORES, BENCHMARK_FILE, LOG_FILE)
WHOLE_MODEL = ("model*.safetensors*", "model_state*.pdparams*")
WEIGHTS = (
    *WHOLE_MODEL,
    "peft_model*.safetensors*",
    "lora_model_state*.pdparams",
    "adapter-*.safetensors",
    "fusion-*.safetensors",
    "head-*.safetensors",
)
SETTINGS = ("training_args.json", "training_args.bin")  # the second is PaddleNLP's
# The weights, and what is saved with them, in the order in which they arrive. They leave in the opposite one.
RESULT = (
    *SETTINGS,
    *WEIGHTS,
    MODEL_CONFIG_FILE,
    "lora_config.json",
    "prefix_config.json",
    "adapters.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    REFERENCE_FILE,
    MANIFEST,
)

_REPLACED_FOLDER = re.compile(rf"checkpoint-\d+|{IN_PROGRESS}")
_KEPT_FOLDER = re.compile(rf"{EARLIER_PREFIX}\d+|{BENCHMARK_FOLDER}|{GUEST_FOLDER}")
_LOG_START = re.compile(rb'$|{"step": \d+, "(epoch|stage)"')


def files_in(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """In the order of the patterns."""
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def order_of_arrival(path: Path) -> int:
    """Of a result's file. Until the manifest is there, the settings and the weights show whose the others are."""
    matches = (place for place, pattern in enumerate(RESULT) if fnmatchcase(path.name, pattern))
    return next(matches, RESULT.index(MANIFEST) - 1)


def is_run_folder(folder: Path) -> bool:
    """Whether one of our commands has written there. Each begins with the log."""
    if (folder / MANIFEST).exists() and files_in(folder, SETTINGS):
        return True
    if any(folder.glob("checkpoint-*/progress.json")):
        return True
    log = folder / LOG_FILE
    if not log.is_file():
        return False
    with log.open("rb") as stream:
        return _LOG_START.match(stream.read(100)) is not None


def may_replace(name: str) -> bool:
    """Whether a run may write or delete the file or folder of this name."""
    return bool(_REPLACED_FOLDER.fullmatch(name)) or any(fnmatchcase(name, pattern) for pattern in OUTPUTS + RESULT)


def is_from_a_run(path: Path) -> bool:
    """Whether a run wrote this file, in its `output_dir` or in a folder of its own there."""
    for entry in (path, *path.parents):
        if (may_replace(entry.name) or _KEPT_FOLDER.fullmatch(entry.name)) and is_run_folder(entry.parent):
            return True
    return False
