"""Copies a run's results, and its checkpoints if asked, to a bucket or another folder."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from paddle_trainers.callbacks.destination import Destination
from paddle_trainers.console import is_first_rank, notice, printable, say
from paddle_trainers.errors import UserError
from paddle_trainers.run_files import EARLIER_PREFIX, IN_PROGRESS, MANIFEST, RESULT, SCORES

_CHECKPOINT = re.compile(r"checkpoint-\d+")
_NOT_A_RESULT = re.compile(rf"checkpoint-\d+|{EARLIER_PREFIX}\d+|{IN_PROGRESS}")


def _visible_files(paths: Iterable[Path]) -> Iterator[Path]:
    """The files at and under `paths`, without hidden ones: those are locks and unfinished writes."""
    for path in sorted(paths):
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _visible_files(path.iterdir())
        else:
            notice(f"{printable(str(path))} is not uploaded: it is neither a file nor a real folder.")


class UploaderCallback(TrainerCallback):
    """Copies what `output_dir` holds to `gcp`: `gs://bucket/folder`, `s3://bucket/folder` or a local path.

    With `checkpoints`, each checkpoint is copied as it is saved. With `at_train_end=False` the results wait for a
    call of `upload_results`. Only the first rank acts, and every failure is a UserError.
    """

    def __init__(
        self,
        gcp: str | os.PathLike[str],
        output_dir: str | os.PathLike[str],
        *,
        checkpoints: bool = False,
        at_train_end: bool = True,
    ) -> None:
        self._destination = Destination(gcp)
        self._output_dir = Path(output_dir)
        self._checkpoints = checkpoints
        self.at_train_end = at_train_end
        self.left_out: set[Path] = set()  # files in `output_dir`, resolved
        self._checked = False
        self._sent: set[tuple[Path, int]] = set()  # each checkpoint's folder, and when it was last changed
        local = self._destination.local_folder
        if local and local.resolve().is_relative_to(self._output_dir.resolve()):
            raise UserError(f"upload_to ({self._destination}) is output_dir or lies in it. Choose a folder outside.")

    def check(self) -> None:
        """Make sure that the destination can be written. Once that is known, a further call does nothing."""
        if is_first_rank() and not self._checked:
            self._destination.check()
            self._checked = True

    def upload_results(self) -> None:
        """Copy any checkpoint that is still due, then everything else in `output_dir`."""
        if not is_first_rank():
            return
        entries = [path for path in self._output_dir.glob("*") if not _NOT_A_RESULT.fullmatch(path.name)]
        results = [path for path in _visible_files(entries) if path.resolve() not in self.left_out]
        if not results and not self._checkpoints_to_copy():
            raise UserError(
                f"There is nothing to upload in {printable(str(self._output_dir))}. Give UploaderCallback the "
                "trainer's output_dir, and save the model before the upload."
            )
        self.check()
        self._upload_checkpoints()
        if results:
            self._upload("the results", results, self._outdated_results())

    def _outdated_results(self) -> list[str]:
        """What an earlier result left at the destination, which would not belong with this one."""
        if not (self._output_dir / MANIFEST).exists() or self._destination.read(MANIFEST) is None:
            return []
        names = self._destination.glob("*")
        of_a_run = [name for name in names if any(fnmatchcase(name, pattern) for pattern in RESULT + SCORES)]
        return [name for name in of_a_run if not (self._output_dir / name).exists()]

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.check()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self._upload_checkpoints()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.at_train_end:
            self.upload_results()

    def _checkpoints_to_copy(self) -> list[Path]:
        """Newest first, since that one matters most if the machine goes away."""
        if not self._checkpoints:
            return []
        folders = [path for path in self._output_dir.glob("*") if _CHECKPOINT.fullmatch(path.name)]
        return sorted(folders, key=lambda folder: int(folder.name.removeprefix("checkpoint-")), reverse=True)

    def _upload_checkpoints(self) -> None:
        """All that the destination lacks, so that a resumed run makes up for an upload that was cut short."""
        if not is_first_rank():
            return
        for folder in self._checkpoints_to_copy():
            version = (folder, folder.stat().st_mtime_ns)
            if version in self._sent:
                continue
            if not self._destination.has_same_file(self._output_dir, Path(folder.name, MANIFEST)):
                self._upload(folder.name, list(_visible_files(folder.iterdir())))
            self._sent.add(version)

    def _upload(self, what: str, files: list[Path], outdated: Sequence[str] = ()) -> None:
        self._destination.copy(self._output_dir, [path.relative_to(self._output_dir) for path in files], outdated)
        say(f"Uploaded {what} to {self._destination}")
