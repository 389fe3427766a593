"""Fixes the commit of a run's model, so that every rank, and the run when it resumes, has the same one."""

from pathlib import Path

from paddle_trainers.checkpoint import manifest
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.inputs import model_name
from paddle_trainers.models.hub import commit_of, is_commit, is_local, split_revision
from paddle_trainers.parallel import ranks
from paddle_trainers.storage import read_json_object
from paddle_trainers.trainers.arguments import FinetuneArguments


def pin_revision(args: FinetuneArguments) -> None:
    """Sets `revision`, which training_args.json then records."""
    if is_local(model_name(args)):
        return
    _, revision = split_revision(model_name(args))
    recorded = None if is_commit(revision) else ranks.on_first_rank(lambda: _revision_of_resumed_run(args))
    if recorded and revision and ranks.on_first_rank(lambda: commit_of(model_name(args))) != recorded:
        notice(f"The run resumes on the commit that it began with, {recorded}. {revision} is another one now.")
    args.revision = recorded or args.revision
    args.revision = ranks.on_first_rank(lambda: commit_of(model_name(args)))


def resumed_checkpoint(args: FinetuneArguments) -> Path | None:
    """The checkpoint that the run is about to go on from, if any."""
    if isinstance(args.resume_from_checkpoint, str):
        return Path(args.resume_from_checkpoint)
    output_dir = Path(args.output_dir)
    steps = manifest.checkpoint_steps(output_dir)
    if steps and (args.resume_from_checkpoint or not args.overwrite_output_dir):
        return manifest.checkpoint_folder(output_dir, steps[0])
    return None


def recorded_settings(args: FinetuneArguments) -> dict[str, object]:
    """Those of the run that the command goes on with, or finds finished. Empty if it starts anew."""
    finished = None if args.overwrite_output_dir and args.do_train else Path(args.output_dir)
    saved = resumed_checkpoint(args) or finished
    try:
        return read_json_object(saved / manifest.SETTINGS_FILE) if saved else {}
    except UserError:  # there is none, or a damaged checkpoint, which is named or passed over when the run resumes
        return {}


def _revision_of_resumed_run(args: FinetuneArguments) -> str | None:
    settings = recorded_settings(args)
    revision = settings.get("revision")
    return str(revision) if revision and settings.get("model_name_or_path") == args.model_name_or_path else None
