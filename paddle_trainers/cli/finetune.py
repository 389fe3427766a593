"""`finetune [CONFIG] [--key value ...]`: reads the settings and hands them to the run."""

from pathlib import Path
from typing import TYPE_CHECKING

from paddle_trainers.api.settings.given import GivenValue, typed_values
from paddle_trainers.api.settings.preference_keys import with_preference_keys
from paddle_trainers.api.settings.script_keys import name_idle_noise, without_script_keys
from paddle_trainers.cli import options
from paddle_trainers.config.finetune import finetune_key_groups
from paddle_trainers.config.inherited import SECRET_KEYS
from paddle_trainers.errors import UserError

if TYPE_CHECKING:
    from paddle_trainers.trainers.arguments import FinetuneArguments

_NEEDED = ("model_name_or_path", "dataset_name_or_path", "output_dir")

_USAGE = """usage: paddle-trainers finetune [CONFIG] [--key value ...]

CONFIG is a JSON or YAML file with the same keys as the flags, which win over it. Needed: --model_name_or_path,
--dataset_name_or_path, --output_dir, and one or more of --do_train, --do_eval and --do_predict.

PaddleNLP's TrainingArguments are keys too, such as --learning_rate, --num_train_epochs, --max_steps,
--per_device_train_batch_size, --gradient_accumulation_steps, --logging_steps, --evaluation_strategy and
--save_strategy. docs/configuration.md lists them. Our own follow."""


def main(argv: list[str]) -> int:
    if options.wants_help(argv):
        print(options.help_text(_USAGE, finetune_key_groups()))
        return 0 if argv else 2
    given = options.read_settings(argv)
    args = _arguments(given)

    from paddle_trainers.jobs.run import ConfigFile, run

    config = None
    if not argv[0].startswith("--"):
        config = ConfigFile(Path(argv[0]).expanduser(), has_secrets=not given.keys().isdisjoint(SECRET_KEYS))
    run(args, config)
    return 0


def parse(argv: list[str]) -> "FinetuneArguments":
    """The arguments that a command line gives."""
    return _arguments(options.read_settings(argv))


def _arguments(given: dict[str, GivenValue]) -> "FinetuneArguments":
    given = with_preference_keys(without_script_keys(given))

    from paddle_trainers.trainers.arguments import FinetuneArguments

    values = typed_values(FinetuneArguments, given)
    for name in _NEEDED:
        if not values.get(name):
            raise UserError(f"{name} is not set. Give it in the config file, or as --{name}.")
    args = FinetuneArguments(**values)
    if not (args.do_train or args.do_eval or args.do_predict):
        raise UserError("There is nothing to do. Set do_train, do_eval or do_predict.")
    name_idle_noise(given)
    return args
