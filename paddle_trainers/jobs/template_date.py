"""Fixes the day that a chat template writes, so that every rank, and the run when it resumes, has the same rows."""

from contextlib import suppress
from datetime import date
from pathlib import Path

from paddle_trainers.checkpoint.manifest import SETTINGS_FILE
from paddle_trainers.errors import UserError
from paddle_trainers.parallel import ranks
from paddle_trainers.storage import read_json_object
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.recorded import recorded_settings


def pin_template_date(args: FinetuneArguments) -> None:
    """Sets `chat_template_date`, which training_args.json then records."""
    args.chat_template_date = ranks.on_first_rank(lambda: _recorded_date(args) or date.today().isoformat())


def _recorded_date(args: FinetuneArguments) -> str | None:
    """That of the run which this one resumes, repeats or evaluates."""
    recorded = recorded_settings(args).get("chat_template_date")
    evaluated = args.lora_path or args.model_name_or_path
    if not (recorded or args.do_train) and evaluated:
        with suppress(UserError):  # it is not a run
            recorded = read_json_object(Path(evaluated).expanduser() / SETTINGS_FILE).get("chat_template_date")
    return str(recorded) if recorded else None
