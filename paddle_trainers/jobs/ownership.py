"""Decides what a command may write into its `output_dir`, and into `upload_to`.

A folder belongs to one run. The same command again finds it finished, a longer one continues it from a checkpoint, and
an evaluation of its weights adds scores. Any other command is refused, unless it sets `overwrite_output_dir`. Nothing
lets a command replace what it reads.
"""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from paddle_trainers import run_files
from paddle_trainers.bench.records.schema import RECORD_VARIABLE
from paddle_trainers.callbacks.destination import Destination
from paddle_trainers.checkpoint import manifest
from paddle_trainers.checkpoint.checkpointer import Progress
from paddle_trainers.checkpoint.identity import model_identity
from paddle_trainers.checkpoint.run_folder import CHOOSE_OR_OVERWRITE, Result, RunFolder
from paddle_trainers.console import notice
from paddle_trainers.data.batching.loaders import Dataset
from paddle_trainers.data.io.splits import local_files
from paddle_trainers.errors import UserError
from paddle_trainers.jobs import scores
from paddle_trainers.jobs.model_sources import model_sources
from paddle_trainers.jobs.revision import recorded_settings
from paddle_trainers.parallel.ranks import on_first_rank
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


def move_measurement_aside(args: FinetuneArguments) -> None:
    """The gate runs a command again and again for its steps, of which a finished run would take none."""
    folder = RunFolder(Path(args.output_dir))
    is_measured = os.environ.get(RECORD_VARIABLE) and args.do_train and not args.benchmark
    if is_measured and not args.overwrite_output_dir and on_first_rank(folder.has_result):
        args.output_dir = str(folder.path / run_files.BENCHMARK_FOLDER)
        args.overwrite_output_dir = True
        args.upload_to = None
        notice(f"{folder.path} holds a finished run, so this measurement is written to {args.output_dir}.")


# Once the trainer is built. Every rank calls these.


@dataclass(frozen=True)
class Training:
    resume: Path | None


def claim_for_training(trainer: BaseTrainer) -> Training | None:
    """None if the folder already holds the result of this very training."""
    args = trainer.args
    checkpointer = trainer.checkpointer
    folder = checkpointer.folder
    if args.benchmark:
        return Training(checkpointer.find(args.resume_from_checkpoint))
    is_protected = not args.overwrite_output_dir
    result = on_first_rank(folder.result) if is_protected else None
    if is_protected:
        on_first_rank(lambda: _require_same_run(trainer, result))

    named = checkpointer.find(args.resume_from_checkpoint) if args.resume_from_checkpoint else None
    changes = on_first_rank(lambda: _changes_since(result, trainer, named)) if result else []
    if result and not changes and on_first_rank(lambda: _is_whole(folder, result)):
        return None

    resume = named or checkpointer.find(is_protected and bool(on_first_rank(folder.checkpoints)))
    if result and changes and not on_first_rank(lambda: _continues(result, trainer, resume)):
        raise _another_run(folder, changes)
    if is_protected and not (result or resume) and on_first_rank(folder.scored_splits):
        raise UserError(f"{folder.path} holds the scores of another model. {CHOOSE_OR_OVERWRITE}")
    if resume:
        on_first_rank(lambda: _require_steps_left(trainer, resume))
    return Training(resume)


def _another_run(folder: RunFolder, changes: list[str]) -> UserError:
    return UserError(f"{folder.path} holds the result of another run: {'; '.join(changes)}. {CHOOSE_OR_OVERWRITE}")


def _require_same_run(trainer: BaseTrainer, result: Result | None) -> None:
    folder = trainer.checkpointer.folder
    if folder.is_federated():
        raise _another_run(folder, ["it is a federation's"])
    if result is None:
        return
    if result.step is None:
        changes = manifest.differences(result.identity, trainer.identity())
    else:
        changes = trainer.checkpointer.identity_changes(folder.path)
    if not (result.settings or folder.checkpoints()):
        changes.append("its settings are not known")
    if changes:
        raise _another_run(folder, changes)


def _changes_since(result: Result, trainer: BaseTrainer, named: Path | None) -> list[str]:
    """What would lead to other weights than the result's. A checkpoint that is newly named may have another past."""
    changes = manifest.setting_changes(result.settings, trainer.config())
    is_new = named and trainer.args.resume_from_checkpoint != result.settings.get("resume_from_checkpoint")
    if named and is_new and not trainer.checkpointer.by_paddlenlp and trainer.checkpointer.setting_changes(named):
        changes.append(f"it did not go on from {named} with these settings")
    return changes


def _is_whole(folder: RunFolder, result: Result) -> bool:
    if result.step is None:
        return False
    try:
        manifest.check_files(folder.path, manifest.weight_entries(folder.path))
    except manifest.Damaged as error:
        notice(f"{error} This run makes its weights again.")
        return False
    return True


def _continues(result: Result, trainer: BaseTrainer, resume: Path | None) -> bool:
    """Whether the command goes on from the run's own checkpoint, to a later end."""
    if resume is None or not trainer.checkpointer.folder.has_checkpoint(resume):
        return False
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


def claim_for_scores(trainer: BaseTrainer, datasets: Mapping[str, Dataset | None]) -> None:
    """For a command that takes no step. `datasets` are those of the splits that it scores."""
    on_first_rank(lambda: _claim_for_scores(trainer, datasets))


def _claim_for_scores(trainer: BaseTrainer, datasets: Mapping[str, Dataset | None]) -> None:
    args = trainer.args
    folder = trainer.checkpointer.folder
    result = folder.result()
    if result is None:
        _claim_for_model(trainer)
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
    return f"to replace only those, add --do_train false --model_name_or_path {args.output_dir} --overwrite_output_dir"


def _is_its_result(args: FinetuneArguments, folder: RunFolder) -> bool:
    """Whether the model has the folder's final weights, from there or from a copy."""
    _, source = next(model_sources(args))
    if source.resolve() == folder.path.resolve():
        return True
    have_manifests = all((path / manifest.MANIFEST).exists() for path in (source, folder.path))
    return have_manifests and manifest.weight_entries(source) == manifest.weight_entries(folder.path)


def _claim_for_model(trainer: BaseTrainer) -> None:
    """A folder without weights holds the scores of one model."""
    folder = trainer.checkpointer.folder
    if folder.checkpoints() or folder.is_federated():
        raise UserError(
            f"{folder.path} holds a training, and these scores would not be its own. Choose another output_dir."
        )
    model = {**model_identity(trainer.model), "quantization": None}  # which is a way to measure it
    recorded = scores.read_evaluations(folder.path).get("model")
    changes = manifest.differences(recorded, model) if recorded else ["which one is not recorded"]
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


def check_destination(trainer: BaseTrainer) -> None:
    """On the first rank. `upload_to` is this run's if the run has named it before, or if it holds no other model."""
    args = trainer.args
    is_replaced = args.overwrite_output_dir and args.do_train and not args.benchmark
    if is_replaced or recorded_settings(args).get("upload_to") == args.upload_to:
        return
    destination = Destination(args.upload_to)
    marks = (manifest.MANIFEST, run_files.MODEL_CONFIG_FILE)
    mark = next((name for name in marks if destination.read(name) is not None), None)
    if mark is None or destination.has_same_file(trainer.output_dir, Path(mark)):
        return
    if not (args.do_train and not args.benchmark and _holds_same_training(destination, trainer)):
        raise UserError(f"{destination} holds another model, which the upload would replace. Choose another upload_to.")


def _holds_same_training(destination: Destination, trainer: BaseTrainer) -> bool:
    try:
        identity = json.loads(destination.read(manifest.MANIFEST) or "")["run"]
        settings = json.loads(destination.read(manifest.SETTINGS_FILE) or "")
    except (ValueError, KeyError, TypeError):
        return False
    return not (
        manifest.differences(identity, trainer.identity()) or manifest.setting_changes(settings, trainer.config())
    )
