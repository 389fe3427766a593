"""Keeps an evaluation from writing over the work of a run that its trainer had no part in."""

import filecmp
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paddle_trainers import run_files
from paddle_trainers.checkpoint.checkpointer import Checkpointer
from paddle_trainers.checkpoint.contents import needs_base
from paddle_trainers.checkpoint.run_folder import RunFolder
from paddle_trainers.console import is_first_rank, notice
from paddle_trainers.parallel.ranks import on_first_rank
from paddle_trainers.storage import remove, writing


class Guest:
    """A trainer is a guest in an `output_dir` that holds a run, until it trains or saves there.

    A guest logs into a subfolder. Its records go there too, unless its model is that run's own.
    """

    def __init__(self, checkpointer: Checkpointer, *, is_owner: bool) -> None:
        self._checkpointer = checkpointer
        self._is_guest: bool | None = False if is_owner else None  # None until the first evaluation
        self._has_kept_scores = False

    def take_over(self) -> None:
        self._is_guest = False

    @property
    def outputs_folder(self) -> Path:
        if self._is_guest:
            return self._checkpointer.output_dir / run_files.GUEST_FOLDER
        return self._checkpointer.outputs_folder

    @property
    def records_folder(self) -> Path:
        return self._checkpointer.output_dir if self._is_guest and self._has_its_model() else self.outputs_folder

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """On every rank. Records that the block replaces with others are set aside."""
        folder = self._checkpointer.folder
        if self._is_guest is None:
            self._is_guest = on_first_rank(lambda: _holds_a_run(folder))
            on_first_rank(self._move_in)
        if not (self._is_guest and self._has_its_model() and is_first_rank()) or self._has_kept_scores:
            yield
            return
        copy = folder.copy_scores()
        try:
            yield
        finally:
            records = run_files.files_in(copy, run_files.RECORDS)
            self._has_kept_scores = not all(filecmp.cmp(old, folder.path / old.name, shallow=False) for old in records)
            if self._has_kept_scores:
                folder.keep_scores(copy)
            else:
                remove(copy)

    def _move_in(self) -> None:
        if not self._is_guest:
            return
        with writing(self.outputs_folder):
            self.outputs_folder.mkdir(exist_ok=True)
        if not self._has_its_model():
            notice(f"{self._checkpointer.output_dir} holds a run, so this evaluation goes to {self.outputs_folder}.")

    def _has_its_model(self) -> bool:
        model = self._checkpointer.trainer.model
        folder = self._checkpointer.output_dir.resolve()
        is_from_pretrained = getattr(model, "base_name", None) == str(folder) and not needs_base(model)
        return is_from_pretrained or getattr(model, "loaded_from", None) == folder


def _holds_a_run(folder: RunFolder) -> bool:
    """Scores alone count only where `finetune` wrote them, since `save_metrics` writes all_results.json too."""
    is_scored = (folder.path / run_files.EVALUATIONS_FILE).exists()
    return bool(folder.has_result() or folder.checkpoints() or folder.is_federated() or is_scored)
