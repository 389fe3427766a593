"""manifest.json: says that a folder is whole, what it holds, and which run it belongs to. Imports no Paddle."""

import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from paddle_trainers import __version__
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.keys import Effect, keys_with
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.run_files import MANIFEST
from paddle_trainers.storage import read_json_object, write_json

FORMAT_VERSION = 1
SETTINGS_FILE = "training_args.json"
PROGRESS_FILE = "progress.json"
STATE_FILE = "trainer_state.json"
OPTIMIZER_PREFIX = "optimizer-"

FileEntry: TypeAlias = dict[str, int | str]  # a file's size and checksum
FileEntries: TypeAlias = dict[str, FileEntry]
# Checks the files of a folder that these entries list, and raises Damaged.
CheckFiles: TypeAlias = Callable[[Path, FileEntries], None]


class Damaged(UserError):
    """A folder's files are not the ones that its manifest lists."""


def describe_file(path: Path) -> FileEntry:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(2**22):
            digest.update(block)
    return {"bytes": path.stat().st_size, "sha256": digest.hexdigest()}


def write_manifest(folder: Path, files: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    header = {"format_version": FORMAT_VERSION, "paddle_trainers_version": __version__}
    write_json(folder / MANIFEST, {**header, **facts, "files": dict(sorted(files.items()))})


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = read_json_object(folder / MANIFEST)
    except UserError as error:
        raise Damaged(f"{folder} is damaged: its {MANIFEST} cannot be read.") from error
    version = manifest.get("format_version")
    files = manifest.get("files")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade paddle-trainers."
        )
    listed = isinstance(files, dict) and all(
        Path(name).name == name and isinstance(files[name], dict) for name in files
    )
    if not (version == FORMAT_VERSION and listed and isinstance(manifest.get("step"), int)):
        raise Damaged(f"{folder} is damaged: its {MANIFEST} lacks the version, the step or the list of files.")
    return manifest


def check_files(folder: Path, entries: FileEntries) -> None:
    for name, expected in entries.items():
        if not (folder / name).is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing.")
        if describe_file(folder / name) != expected:
            raise Damaged(f"{folder} is damaged: {name} does not match its checksum.")


def verify(folder: Path, check: CheckFiles = check_files, *, optimizer: bool = True) -> dict[str, Any]:
    """The manifest, once the files that it lists are known to be unchanged: all, or those but the `optimizer`'s."""
    manifest = read_manifest(folder)
    files = manifest["files"]
    check(folder, {name: files[name] for name in files if optimizer or not name.startswith(OPTIMIZER_PREFIX)})
    return manifest


def check_weights(folder: Path) -> None:
    """Refuses a run's weights that have changed since they were saved. Its other files are the user's to edit."""
    if not (folder / MANIFEST).exists():
        return
    is_ours = (folder / SETTINGS_FILE).exists() or b'"paddle_trainers_version"' in (folder / MANIFEST).read_bytes()
    if not is_ours:
        return
    try:
        check_files(folder, weight_entries(folder))
    except Damaged as error:
        raise Damaged(
            f"{error} Copy the folder again, or use a checkpoint. If you changed it on purpose, delete its {MANIFEST}."
        ) from error


def weight_entries(folder: Path) -> FileEntries:
    files = read_manifest(folder)["files"]
    return {
        name: files[name] for name in files if name.endswith(".safetensors") and not name.startswith(OPTIMIZER_PREFIX)
    }


def step_of(checkpoint: Path) -> int:
    return read_json_object(checkpoint / STATE_FILE)["global_step"]


def checkpoint_folder(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def checkpoint_steps(output_dir: Path) -> list[int]:
    matches = (re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", path.name) for path in output_dir.glob("checkpoint-*/"))
    return sorted(int(match[1]) for match in matches if match)


def is_foreign(folder: Path) -> bool:
    """Whether PaddleNLP's own trainer wrote this checkpoint."""
    marks = ("training_args.bin", "scheduler.pdparams", "*.pdopt")
    return not (folder / MANIFEST).exists() and any(any(folder.glob(mark)) for mark in marks)


def is_from_split_run(folder: Path) -> bool:
    """Whether PaddleNLP wrote this checkpoint for one of our runs."""
    return is_foreign(folder) and (folder / PROGRESS_FILE).exists()


def is_unified(folder: Path) -> bool:
    """Whether PaddleNLP wrote this checkpoint with `unified_checkpoint`, without which it cannot read it."""
    return any(folder.glob("*model.safetensors.index.json"))


def whole_checkpoint(output_dir: Path, named: Path | None, check: CheckFiles = check_files) -> Path | None:
    """The named checkpoint, or else the newest whole one, once its files are checked."""
    if named is None:
        return newest_whole_checkpoint(output_dir, check)
    verify_checkpoint(named, check)
    return named


def newest_whole_checkpoint(output_dir: Path, check: CheckFiles = check_files) -> Path | None:
    """None if there is no checkpoint. A damaged one is named and passed over."""
    problems: list[Damaged] = []
    for step in reversed(checkpoint_steps(output_dir)):
        folder = checkpoint_folder(output_dir, step)
        try:
            verify_checkpoint(folder, check)
        except Damaged as error:
            problems.append(error)
            continue
        for problem in problems:
            notice(f"{problem} Using {folder.name} instead.")
        return folder
    if problems:
        raise UserError(
            f"{problems[0]} No checkpoint there is whole. Restore one, or set overwrite_output_dir to start anew."
        )
    return None


def paddlenlp_checkpoint(output_dir: Path, named: Path | None) -> Path | None:
    """The same for a run whose checkpoints PaddleNLP writes. They have no checksums, and we add progress.json last."""
    steps = reversed(checkpoint_steps(output_dir))
    folders = [named] if named else [checkpoint_folder(output_dir, step) for step in steps]
    for folder in folders:
        if (folder / MANIFEST).exists():
            raise UserError(
                f"{folder} is not in PaddleNLP's format, which this run's settings ask for. To go on from its weights, "
                "give it as model_name_or_path with another output_dir."
            )
        if (folder / PROGRESS_FILE).exists():
            return folder
        notice(f"{folder} has no {PROGRESS_FILE}, so it is not a finished checkpoint of such a run.")
    if folders:
        raise UserError(f"{folders[0]} cannot be resumed. Name a whole checkpoint, or set overwrite_output_dir.")
    return None


def verify_checkpoint(folder: Path, check: CheckFiles = check_files) -> dict[str, Any]:
    if not folder.is_dir():
        raise UserError(f"There is no checkpoint at {folder}. Check resume_from_checkpoint.")
    if is_from_split_run(folder):
        raise UserError(
            f"{folder} holds PaddleNLP's own pickled state, from a run that split the model. To resume it, keep that "
            "run's settings, and name it as the arguments' resume_from_checkpoint."
        )
    if is_foreign(folder):
        raise UserError(
            f"{folder} holds PaddleNLP's own pickled state, which this run cannot resume. To go on from its weights, "
            "give it as model_name_or_path (or lora_path) with another output_dir."
        )
    manifest = verify(folder, check)
    if manifest.get("kind") != "checkpoint":
        raise UserError(f"{folder} holds final weights, not a checkpoint. Name one of its checkpoint-N folders.")
    return manifest


def setting_changes(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Among the settings that may change on resuming. The run then differs from an unbroken one."""
    names = list(keys_with(FinetuneSettings, Effect.CHANGES_TRAINING))
    if new.get("load_best_model_at_end"):  # these then decide among which weights the best are chosen
        names += ["evaluation_strategy", "eval_steps"]
    keys = [key for key in names if key in old and key in new]
    return [f"{key} was {old[key]!r} and is now {new[key]!r}" for key in keys if old[key] != new[key]]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """What changed between two flat descriptions of a run. A fact that either does not know is no change."""
    known = (key for key in new if old.get(key) is not None and new[key] is not None)
    return [f"{key} was {old[key]!r} and is now {new[key]!r}" for key in known if old[key] != new[key]]
