"""A command's upload. `upload_to` is a copy of one run's folder, so it too has one owner."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from paddle_trainers import run_files
from paddle_trainers.callbacks.destination import Destination
from paddle_trainers.callbacks.uploader import UploaderCallback
from paddle_trainers.checkpoint import manifest
from paddle_trainers.checkpoint.identity import model_identity
from paddle_trainers.config.inherited import SECRET_KEYS
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.run_files import MANIFEST
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.base import BaseTrainer
from paddle_trainers.trainers.recorded import recorded_settings


def make_uploader(args: FinetuneArguments, config_with_secrets: Path | None) -> UploaderCallback | None:
    if not args.upload_to:
        return None
    uploader = UploaderCallback(
        args.upload_to, args.output_dir, checkpoints=args.upload_checkpoints, at_train_end=False
    )
    if config_with_secrets and config_with_secrets.resolve().is_relative_to(Path(args.output_dir).resolve()):
        notice(f"{config_with_secrets} is not uploaded, since it may hold {' or '.join(SECRET_KEYS)}.")
        uploader.left_out.add(config_with_secrets.resolve())
    uploader.check()
    return uploader


def check_destination(trainer: BaseTrainer) -> None:
    """On the first rank. Refuses a destination whose result, newest checkpoint or scores are another run's."""
    args = trainer.args
    destination = Destination(args.upload_to)
    recorded = recorded_settings(args)
    began_to_overwrite = recorded.get("overwrite_output_dir") and recorded.get("upload_to") == args.upload_to
    if began_to_overwrite or (args.overwrite_output_dir and _trains(args)):
        return
    if _holds_other_weights(destination, trainer) or _holds_other_scores(destination, trainer):
        raise UserError(f"{destination} holds another model, which the upload would replace. Choose another upload_to.")


def _trains(args: FinetuneArguments) -> bool:
    return args.do_train and not args.benchmark


def _holds_other_weights(destination: Destination, trainer: BaseTrainer) -> bool:
    manifests = [MANIFEST] if destination.read(MANIFEST) is not None else []
    has_model = destination.read(run_files.MODEL_CONFIG_FILE) is not None
    if has_model and not manifests and destination.read(manifest.SETTINGS_FILE) is None:
        return not destination.has_same_file(trainer.output_dir, Path(run_files.MODEL_CONFIG_FILE))
    manifests += sorted(destination.glob(f"checkpoint-*/{MANIFEST}"), key=lambda name: (len(name), name))[-1:]
    return not all(_is_own(destination, Path(name), trainer) for name in manifests)


def _is_own(destination: Destination, name: Path, trainer: BaseTrainer) -> bool:
    """Whether the manifest of this name is the folder's own, or of this training, or of an earlier state of it."""
    args = trainer.args
    folder = trainer.checkpointer.folder
    if destination.has_same_file(folder.path, name):
        return True
    theirs = _read_object(destination, name)
    identity = theirs.get("run")
    if not (_trains(args) and isinstance(identity, Mapping)) or manifest.differences(identity, trainer.identity()):
        return False
    settings = _read_object(destination, name.with_name(manifest.SETTINGS_FILE))
    is_from_this_folder = folder.checkpoints() and settings.get("output_dir") == args.output_dir
    return bool(is_from_this_folder) or not manifest.setting_changes(settings, trainer.config())


def _holds_other_scores(destination: Destination, trainer: BaseTrainer) -> bool:
    scored = _read_object(destination, Path(run_files.EVALUATIONS_FILE)).get("model")
    if not isinstance(scored, Mapping) or trainer.args.overwrite_output_dir:
        return False
    return trainer.args.do_train or bool(manifest.differences(scored, model_identity(trainer.model)))


def _read_object(destination: Destination, name: Path) -> dict[str, object]:
    """Empty if there is no such file, or if it is not what we write."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(destination.read(name.as_posix()) or "{}"))
    return {}
