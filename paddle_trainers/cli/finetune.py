"""`finetune [CONFIG] [--key value ...]`: reads the settings and hands them to the run."""

from typing import Any

from paddle_trainers.cli import options
from paddle_trainers.config.data import DataSettings
from paddle_trainers.config.tasks import TaskSettings
from paddle_trainers.config.trainer import JobSettings, TrainerSettings
from paddle_trainers.errors import UserError

# Keys of PaddleNLP's run_finetune.py. What the first ones ask for always happens, or cannot change the result.
WITHOUT_EFFECT = ("save_generation_output", "flash_mask", "fuse_attention_qkv", "fuse_attention_ffn")
NOT_OFFERED = ("pissa", "vera", "lokr", "prefix_tuning", "reft", "use_mora", "weight_quantize_algo")
_OFF = ("false", "0", "no", "none", "")

_USAGE = """usage: paddle-trainers finetune [CONFIG] [--key value ...]

CONFIG is a JSON or YAML file with the same keys as the flags, which win over it. Needed: --model_name_or_path,
--dataset_name_or_path, --output_dir, and one or more of --do_train, --do_eval and --do_predict.

PaddleNLP's TrainingArguments are keys too, such as --learning_rate, --num_train_epochs, --max_steps,
--per_device_train_batch_size, --gradient_accumulation_steps, --logging_steps, --evaluation_strategy and
--save_strategy. docs/configuration.md lists them. Our own:
"""


def parse(argv: list[str]) -> Any:
    """The FinetuneArguments that a command line gives."""
    given = options.read_settings(argv)
    for key in given.keys() & NOT_OFFERED:
        value, source = given.pop(key)
        words = (value or ["true"]) if isinstance(value, options.Words) else [value]
        if str(words[0]).lower() not in _OFF:
            raise UserError(f"In {source}, {key} is on, and that method is not offered. Remove it; lora is offered.")
    for key in given.keys() & WITHOUT_EFFECT:
        value, source = given.pop(key)
        options.convert(key, False if value is None else value, bool, source)

    from paddle_trainers.trainers.arguments import FinetuneArguments

    values = options.typed_values(FinetuneArguments, given)
    for key in ("model_name_or_path", "dataset_name_or_path", "output_dir"):
        if not values.get(key):
            raise UserError(f"{key} is not set. Give it in the config file, or as --{key}.")
    args = FinetuneArguments(**values)
    if not (args.do_train or args.do_eval or args.do_predict):
        raise UserError("There is nothing to do. Set do_train, do_eval or do_predict.")
    return args


def main(argv: list[str]) -> int:
    if not argv or "--help" in argv or "-h" in argv:
        print(_USAGE, *map(options.describe, (JobSettings, DataSettings, TrainerSettings, TaskSettings)), sep="\n")
        return 0 if argv else 2
    args = parse(argv)

    from paddle_trainers.jobs.run import run

    run(args)
    return 0
