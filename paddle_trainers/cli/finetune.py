"""`finetune [CONFIG] [--key value ...]`: reads the settings and hands them to the run."""

from typing import TYPE_CHECKING

from paddle_trainers.api.settings.arguments import check_has_work, finetune_values
from paddle_trainers.api.settings.given import GivenValue
from paddle_trainers.cli import options
from paddle_trainers.config.finetune import finetune_key_groups

if TYPE_CHECKING:
    from paddle_trainers.trainers.arguments import FinetuneArguments

_USAGE = """usage: paddle-trainers finetune [CONFIG] [--key value ...]

CONFIG is a JSON or YAML file with the same keys as the flags, which win over it. Needed: --model_name_or_path,
--dataset_name_or_path, --output_dir, and one or more of --do_train, --do_eval and --do_predict.

PaddleNLP's TrainingArguments are keys too, such as --learning_rate, --num_train_epochs, --max_steps,
--per_device_train_batch_size, --gradient_accumulation_steps, --logging_steps, --evaluation_strategy and
--save_strategy. docs/reference/keys.md lists them. Our own follow."""


def main(argv: list[str]) -> int:
    if options.wants_help(argv):
        print(options.help_text(_USAGE, finetune_key_groups()))
        return 0 if argv else 2
    given = options.read_settings(argv)
    args = _arguments(given)

    from paddle_trainers.jobs.run import ConfigFile, run

    run(args, None if argv[0].startswith("--") else ConfigFile.at(argv[0], given))
    return 0


def parse(argv: list[str]) -> "FinetuneArguments":
    """The arguments that a command line gives."""
    return _arguments(options.read_settings(argv))


def _arguments(given: dict[str, GivenValue]) -> "FinetuneArguments":
    values = finetune_values(given, spelled="--{}")

    from paddle_trainers.trainers.arguments import FinetuneArguments

    args = FinetuneArguments(**values)
    check_has_work(args, given)
    return args
