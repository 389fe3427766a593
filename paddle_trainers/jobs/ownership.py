"""Decides what a command may write into its `output_dir`.

A folder belongs to one run. The same command again finds it finished, a longer one continues it from a checkpoint, and
an evaluation of its weights adds scores. Any other command is refused, unless it sets `overwrite_output_dir`. Nothing
lets a command replace what it reads.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from paddle_trainers import run_files
from paddle_trainers.bench.records.schema import RECORD_VARIABLE
from paddle_trainers.callbacks.destination import Destination
from paddle_trainers.checkpoint import manifest
from paddle_trainers.checkpoint.checkpointer import Progress
from paddle_trainers.checkpoint.identity import model_identity
from paddle_trainers.checkpoint.run_folder import CHOOSE_OR_OVERWRITE, Claim, Result, RunFolder
from paddle_trainers.console import is_first_rank, notice
from paddle_trainers.data.batching.loaders import Dataset
from paddle_trainers.data.io.splits import local_files
from paddle_trainers.errors import UserError
from paddle_trainers.jobs import scores
from paddle_trainers.jobs.model_sources import model_sources
from paddle_trainers.parallel.ranks import on_first_rank
from paddle_trainers.storage import hidden_beside, remove
from paddle_trainers.trainers import feeding
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.base import BaseTrainer

# Before the model loads


def check_inputs(args: FinetuneArguments, config_file: Path | None) -> None:
    """Refuses to write over what the command reads, or over a file of the user's."""
    folder = RunFolder(Path(args.output_dir))
    saves = args.do_train and not args.benchmark
    upload_folder = Destination(args.upload_to).local_folder if args.upload_to else None
    for role, path in _input_folders(args):
        if saves:
            folder.protect(role, path)
        if upload_folder:
            RunFolder(upload_folder).protect(role, path, "upload_to")

    written = _written_names(args) if saves else run_files.OUTPUTS
    users_files = [path.resolve() for path in folder.users_files(written)]
    for role, path in _input_files(args, config_file):
        if path.resolve() in users_files or (saves and role == "the data"):
            folder.protect(role, path)
        if upload_folder:
            RunFolder(upload_folder).protect(role, path, "upload_to")
    if not args.overwrite_output_dir:
        folder.protect_users_files(written)


def _input_folders(args: FinetuneArguments) -> Iterator[tuple[str, Path]]:
    yield from model_sources(args)
    if args.tokenizer_name_or_path:
        yield "the tokenizer", Path(args.tokenizer_name_or_path).expanduser()


def _input_files(args: FinetuneArguments, config_file: Path | None) -> Iterator[tuple[str, Path]]:
    if config_file:
        yield "the config", config_file
    if args.chat_template and os.path.isfile(os.path.expanduser(args.chat_template)):
        yield "the chat template", Path(args.chat_template).expanduser()
    for path in local_files(args.dataset_name_or_path):
        yield "the data", path


def _written_names(args: FinetuneArguments) -> tuple[str, ...]:
    """LoRA and adapters have configs of their own."""
    has_adapters = args.lora or args.lora_path or args.adapter_config()
    result = tuple(name for name in run_files.RESULT if not (has_adapters and name == run_files.MODEL_CONFIG_FILE))
    return result + run_files.OUTPUTS


@contextmanager
def sparing_finished_run(args: FinetuneArguments) -> Iterator[None]:
    """The gate runs a command again and again for its steps, of which a finished run would take none.

    Such a command trains in a hidden folder that is then removed. The gate gets its own copy of the timings.
    """
    folder = RunFolder(Path(args.output_dir))
    is_measured = os.environ.get(RECORD_VARIABLE) and args.do_train and not args.benchmark
    if not (is_measured and not args.overwrite_output_dir and on_first_rank(folder.has_result)):
        yield
        return
    notice(f"{folder.path} holds a finished run, so this one is only measured, and nothing of it is kept.")
    scratch = on_first_rank(lambda: hidden_beside(folder.path / "measured"))
    args.output_dir = str(scratch)
    args.upload_to = None
    try:
        yield
    finally:
        if is_first_rank():
            remove(scratch)


# Once the trainer is built. Every rank calls these.


def claim_for_training(trainer: BaseTrainer) -> Claim | None:
    """None if the folder already holds the result of this very training."""
    args = trainer.args
    checkpointer = trainer.checkpointer
    folder = checkpointer.folder
    if args.benchmark:
        resume = checkpointer.find(args.resume_from_checkpoint)
        return on_first_rank(lambda: folder.claim_for_benchmark(resume))

    result = on_first_rank(lambda: _result_of_same_run(trainer))
    if not args.resume_from_checkpoint and on_first_rank(lambda: _is_finished(trainer, result, None)):
        return None  # without reading any checkpoint, which may be large or gone
    has_checkpoints = not args.overwrite_output_dir and bool(on_first_rank(folder.checkpoints))
    resume = checkpointer.find(args.resume_from_checkpoint or has_checkpoints)
    if args.resume_from_checkpoint and on_first_rank(lambda: _is_finished(trainer, result, resume)):
        return None
    return on_first_rank(lambda: _claim(trainer, result, resume))


def _claim(trainer: BaseTrainer, result: Result | None, resume: Path | None) -> Claim:
    args = trainer.args
    folder = trainer.checkpointer.folder
    changes = _changes_since(result, trainer, resume if args.resume_from_checkpoint else None) if result else []
    if result and changes and not _continues(result, trainer, resume):
        if resume is None and _is_only_longer(result, trainer):
            raise UserError(
                f"The run in {folder.path} is finished, and has no checkpoint to go on from ({'; '.join(changes)}). "
                f"To train its weights further, start a new run with model_name_or_path={folder.path} and another "
                "output_dir. To train from the start, choose another output_dir, or set overwrite_output_dir."
            )
        raise _another_run(folder, changes)
    if not (result or resume or args.overwrite_output_dir) and folder.scored_splits():
        raise UserError(f"{folder.path} holds the scores of another model. {CHOOSE_OR_OVERWRITE}")
    if resume:
        _require_steps_left(trainer, resume)
    if result and (changes or trainer.checkpointer.by_paddlenlp):
        return Claim.beside_result(resume)
    # A result that is not whole is set aside, since it may have been edited on purpose.
    return Claim(resume, deletes=args.overwrite_output_dir, clears_outputs=True)


def _another_run(folder: RunFolder, changes: list[str]) -> UserError:
    return UserError(f"{folder.path} holds the result of another run: {'; '.join(changes)}. {CHOOSE_OR_OVERWRITE}")


def _result_of_same_run(trainer: BaseTrainer) -> Result | None:
    """The folder's result, unless it is to be overwritten. One of other data or of another model is refused."""
    folder = trainer.checkpointer.folder
    if folder.is_federated():
        raise UserError(f"{folder.path} holds a federated run. Choose another output_dir.")
    result = None if trainer.args.overwrite_output_dir else folder.result()
    if result is None:
        return None
    if result.step is None:
        changes = manifest.differences(result.identity, trainer.identity())
    else:
        changes = trainer.checkpointer.identity_changes(folder.path)
    if not (result.settings or folder.checkpoints()):
        changes.append("its settings are not known")
    if changes:
        raise _another_run(folder, changes)
    return result


def _changes_since(result: Result, trainer: BaseTrainer, named: Path | None) -> list[str]:
    """What would lead to other weights than the result's. A checkpoint that is newly named may have another past."""
    changes = manifest.setting_changes(result.settings, trainer.config())
    is_new = named and trainer.args.resume_from_checkpoint != result.settings.get("resume_from_checkpoint")
    if named and is_new and not trainer.checkpointer.by_paddlenlp and trainer.checkpointer.setting_changes(named):
        changes.append(f"it did not go on from {named} with these settings")
    return changes


def _is_finished(trainer: BaseTrainer, result: Result | None, named: Path | None) -> bool:
    if result is None or result.step is None or _changes_since(result, trainer, named):
        return False
    folder = trainer.output_dir
    weights = manifest.weight_entries(folder)
    missing = {
        name: entry for name, entry in manifest.read_manifest(folder)["files"].items() if not (folder / name).exists()
    }
    try:
        manifest.check_files(folder, missing | weights)
    except manifest.Damaged as error:
        notice(f"{error} This run makes its result again.")
        return False
    return True


def _continues(result: Result, trainer: BaseTrainer, resume: Path | None) -> bool:
    """Whether the command goes on from the run's own checkpoint, to a later end."""
    if resume is None or not trainer.checkpointer.folder.has_checkpoint(resume):
        return False
    return _ends_later(result, trainer)


def _is_only_longer(result: Result, trainer: BaseTrainer) -> bool:
    others = {name: value for name, value in trainer.config().items() if name not in ("max_steps", "num_train_epochs")}
    return not manifest.setting_changes(result.settings, others) and _ends_later(result, trainer)


def _ends_later(result: Result, trainer: BaseTrainer) -> bool:
    return _planned_steps(trainer, trainer.config()) > _planned_steps(trainer, result.settings)


def _planned_steps(trainer: BaseTrainer, settings: Mapping[str, object]) -> int:
    max_steps = int(str(settings["max_steps"]))
    if max_steps > 0:
        return max_steps
    steps_per_epoch = feeding.make_plan(trainer.args, trainer.settings).steps_per_epoch(len(trainer.train_dataset))
    return int(steps_per_epoch * float(str(settings["num_train_epochs"])))


def _require_steps_left(trainer: BaseTrainer, checkpoint: Path) -> None:
    """Without a step, the checkpoint's weights would be recorded beside settings that did not make them."""
    step = manifest.step_of(checkpoint)
    planned = _planned_steps(trainer, trainer.config())
    stopped_early = Progress.read(checkpoint).stopped_early
    if step < planned and not stopped_early:
        return
    changes = [] if trainer.checkpointer.by_paddlenlp else trainer.checkpointer.setting_changes(checkpoint)
    if step > planned or changes:
        reason = "its run stopped early" if stopped_early else f"this run ends at step {planned}"
        changed = f" ({'; '.join(changes)})" if changes else ""
        raise UserError(
            f"Nothing is left to train after {checkpoint}, since {reason}, and it was saved with other settings"
            f"{changed}. Restore those, choose another output_dir, or set overwrite_output_dir to start anew."
        )


def make_way_for_scores(trainer: BaseTrainer, datasets: Mapping[str, Dataset | None]) -> None:
    """On the first rank, for a command that takes no step. `datasets` are those of the splits that it scores.

    Scores that stand in its way are a reason to refuse it, and with `overwrite_output_dir` they are deleted.
    """
    args = trainer.args
    folder = trainer.checkpointer.folder
    result = folder.result()
    if result is None:
        _make_way_for_model(trainer)
    elif not (args.do_train or _is_its_result(args, folder)):
        raise UserError(
            f"{folder.path} holds the weights of a run, and these would be another model's scores. Choose another "
            f"output_dir, or to evaluate that run, set model_name_or_path to {folder.path}."
        )

    evaluations = scores.read_evaluations(folder.path)
    for split in sorted(folder.scored_splits() & set(datasets)):
        recorded = evaluations.get(split) or (result.settings if result else {})
        changes = manifest.differences(recorded, scores.describe_evaluation(trainer, datasets[split]))
        if changes and not args.overwrite_output_dir:
            raise UserError(
                f"{folder.path} holds {split} scores that were measured otherwise: {'; '.join(changes)}. Choose "
                f"another output_dir, or {_how_to_replace_scores(args)}."
            )
        if changes:
            scores.forget_split(folder.path, split, trainer.record_file(split))


def _how_to_replace_scores(args: FinetuneArguments) -> str:
    if not args.do_train:
        return "set overwrite_output_dir to replace them"
    starts = [name for name in ("lora_path", "fuse_adapters") if getattr(args, name)]
    without = "".join(f"remove {name} and " for name in starts)
    flags = f"--do_train false --model_name_or_path {args.output_dir} --overwrite_output_dir"
    return f"to replace only those, {without}add {flags}"


def _is_its_result(args: FinetuneArguments, folder: RunFolder) -> bool:
    """Whether the model has the folder's final weights, from there or from a copy."""
    _, source = next(model_sources(args))
    if source.resolve() == folder.path.resolve():
        return True
    have_manifests = all((path / manifest.MANIFEST).exists() for path in (source, folder.path))
    return have_manifests and manifest.weight_entries(source) == manifest.weight_entries(folder.path)


def _make_way_for_model(trainer: BaseTrainer) -> None:
    """A folder without weights holds the scores of one model."""
    folder = trainer.checkpointer.folder
    if folder.checkpoints() or folder.is_federated():
        raise UserError(
            f"{folder.path} holds a training, and these scores would not be its own. Choose another output_dir."
        )
    model = {**model_identity(trainer.model), "quantization": None}  # which is a way to measure it
    recorded = scores.read_evaluations(folder.path).get("model")
    changes = manifest.differences(recorded, model) if recorded else []  # release 0.1.0 recorded none
    if changes and folder.scored_splits():
        if not trainer.args.overwrite_output_dir:
            raise UserError(
                f"{folder.path} holds the scores of another model: {'; '.join(changes)}. {CHOOSE_OR_OVERWRITE}"
            )
        folder.discard_outputs()
        trainer.run_log.keep(0)
    if not trainer.run_log.path.exists():
        trainer.run_log.keep(0)
    scores.add_evaluations(folder.path, {"model": model})
