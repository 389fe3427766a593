"""Tells the settings that can explain a difference between runs from those that cannot."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import PurePath

_INCIDENTAL = (
    # Where files go, and what is shown or kept of a run
    "output_dir",
    "output_signal_dir",
    "overwrite_output_dir",
    "run_name",
    "logging_*",
    "log_on_each_node",
    "report_to",
    "disable_tqdm",
    "save_st*",
    "save_total_limit",
    "upload_*",
    # What is done around the steps
    "do_*",
    "eval_on_start",
    "eval_steps",
    "evaluation_strategy",
    "benchmark",
    "benchmark_warmup_steps",
    "check_memory",
    "data_is_unchanged",
    "resume_from_checkpoint",
    # Another name of a setting, or a value that follows from others
    "predict_with_generate",
    "lr_scheduler_type",
    "lora_rank_pattern",
    "lora_alpha_pattern",
    "lora_modules_to_save",
    "sharding_degree",
    "local_rank",
)
_PATHS = ("model_name_or_path", "dataset_name_or_path", "tokenizer_name_or_path", "lora_path")


def telling_settings(config: Mapping[str, object]) -> dict[str, object]:
    """Without the incidental ones. A model or a data set goes by its name, since its folder varies by machine."""
    settings = {}
    for key, value in config.items():
        if any(fnmatchcase(key, pattern) for pattern in _INCIDENTAL):
            continue
        if key in _PATHS and isinstance(value, str):
            value = PurePath(value).name
        settings[key] = value
    if "lr_scheduler_type" in config:  # PaddleNLP's own arguments have only that name
        settings["lr_scheduler"] = config.get("lr_scheduler") or config["lr_scheduler_type"]
    return settings
