"""Fixes the commit of a run's model, so that every rank, and the run when it resumes, has the same one."""

from paddle_trainers.console import notice
from paddle_trainers.jobs.inputs import model_name
from paddle_trainers.models.hub import commit_of, is_commit, is_local, split_revision
from paddle_trainers.parallel import ranks
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.recorded import recorded_settings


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


def _revision_of_resumed_run(args: FinetuneArguments) -> str | None:
    settings = recorded_settings(args)
    revision = settings.get("revision")
    return str(revision) if revision and settings.get("model_name_or_path") == args.model_name_or_path else None
