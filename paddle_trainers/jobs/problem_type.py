"""Keeps a resumed classification to its problem, though today's rules may find its labels doubtful."""

from contextlib import suppress
from pathlib import Path

from paddle_trainers.checkpoint.manifest import MANIFEST, read_manifest
from paddle_trainers.checkpoint.model_folders import config_of
from paddle_trainers.errors import UserError
from paddle_trainers.models.head_spec import heads_in
from paddle_trainers.parallel import ranks
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.recorded import recorded_settings, resumed_checkpoint


def pin_problem_type(args: FinetuneArguments) -> None:
    """Sets `problem_type`, which training_args.json then records."""
    if args.task == "classification" and args.do_train and not args.problem_type:
        args.problem_type = ranks.on_first_rank(lambda: _recorded_problem(args))


def _recorded_problem(args: FinetuneArguments) -> str | None:
    settings = recorded_settings(args)
    if settings.get("task") != "classification":
        return None
    if settings.get("problem_type"):
        return str(settings["problem_type"])
    saved = resumed_checkpoint(args) or Path(args.output_dir)
    with suppress(UserError):  # It is damaged, which is named or passed over when the run resumes.
        if (saved / MANIFEST).exists() and "data_rules" not in read_manifest(saved):
            heads, active = heads_in(config_of(str(saved)), saved)
            return heads[active].kind if heads else None
    return None
