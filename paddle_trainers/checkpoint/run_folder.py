"""What a run's `output_dir` holds, and the only ways in which finished work leaves it. Imports no Paddle.

The weights, settings, log and scores in the folder always belong together. A training that will replace a result
writes its outputs into `in-progress`, and they move up with the new weights.
"""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from paddle_trainers import run_files
from paddle_trainers.checkpoint import manifest
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.run_files import IN_PROGRESS, LOG_FILE, files_in
from paddle_trainers.storage import discard, hidden_beside, read_json_object, writing

CHOOSE_OR_OVERWRITE = "Choose another output_dir, or set overwrite_output_dir to replace it."


@dataclass(frozen=True)
class Result:
    """What is known of the run that left a folder's final weights."""

    identity: Mapping[str, object]
    settings: Mapping[str, object]
    step: int | None = None  # None without a manifest, as where PaddleNLP saved the weights


@dataclass(frozen=True)
class Claim:
    """What a training may do in the folder. Other work there is set aside, or with `deletes` deleted."""

    resume: Path | None
    subfolder: str = ""  # for its outputs, where those of the folder stay
    keeps_result: bool = False
    keeps_checkpoints: bool = False
    deletes: bool = False
    clears_outputs: bool = False  # whether scores and timings go that no weights in the folder have

    @classmethod
    def beside_result(cls, resume: Path | None) -> "Claim":
        """The result stays whole until the training's own takes its place."""
        return cls(resume, IN_PROGRESS, keeps_result=True)

    @property
    def replaces_result(self) -> bool:
        return self.subfolder == IN_PROGRESS


@dataclass(frozen=True)
class RunFolder:
    """Only the first rank changes it, and only while it holds the folder's lock."""

    path: Path

    # What it holds

    def checkpoints(self, after_step: int = -1) -> list[Path]:
        steps = manifest.checkpoint_steps(self.path)
        return [manifest.checkpoint_folder(self.path, step) for step in steps if step > after_step]

    def has_result(self) -> bool:
        return bool(self._result_files())

    def result(self) -> Result | None:
        if not self.has_result():
            return None
        try:
            recorded = manifest.read_manifest(self.path)
        except manifest.Damaged:
            record = self._read(run_files.BENCHMARK_FILE)
            return Result(record.get("workload", {}), record.get("config", {}))
        settings = read_json_object(self.path / manifest.SETTINGS_FILE)
        if "dry_run" not in settings:  # the first release, which turned bf16 off on a CPU whatever was asked for
            settings.pop("bf16", None)
        return Result(recorded["run"], settings, recorded["step"])

    def scored_splits(self) -> set[str]:
        """`eval` and `test`, as far as the folder has their scores."""
        return {name.partition("_")[0] for name in self._read(run_files.RESULTS_FILE)} & {"eval", "test"}

    def is_federated(self) -> bool:
        return "clients" in self._read(run_files.RESULTS_FILE) or any(self.path.glob("checkpoint-*/federation.json"))

    def holds_work(self) -> bool:
        """Whether it has anything that took a run to make, beyond a log and timings."""
        return bool(self.checkpoints() or self.has_result() or self.scored_splits() or self.is_federated())

    def users_files(self, patterns: tuple[str, ...]) -> list[Path]:
        """The files of such names that none of our commands wrote."""
        own = self._result_files() + self._outputs()
        return [path for path in files_in(self.path, patterns) if path not in own]

    def could_replace(self, path: Path) -> bool:
        """Whether a run here could write over this file, or over the files of this folder."""
        here = self.path.resolve()
        places = {path.resolve(), path.parent.resolve() / path.name}  # a link is replaced, whatever it points to
        inside = [place.relative_to(here).parts for place in places if place.is_relative_to(here)]
        return any(not parts or run_files.may_replace(parts[0]) for parts in inside)

    def _read(self, name: str) -> dict:
        """One of the outputs. Empty if there is none."""
        path = self.path / name
        return read_json_object(path) if path.exists() and run_files.is_run_folder(self.path) else {}

    def _outputs(self) -> list[Path]:
        return files_in(self.path, run_files.OUTPUTS) if run_files.is_run_folder(self.path) else []

    def _result_files(self) -> list[Path]:
        """In the order in which they leave."""
        try:
            paths = [self.path / name for name in (manifest.MANIFEST, *manifest.read_manifest(self.path)["files"])]
        except manifest.Damaged:
            paths = self._unlisted_result_files()
        return sorted(filter(Path.exists, paths), key=run_files.order_of_arrival, reverse=True)

    def _unlisted_result_files(self) -> list[Path]:
        if not (files_in(self.path, run_files.SETTINGS) and run_files.is_run_folder(self.path)):
            return []
        has_whole_model = bool(files_in(self.path, run_files.WHOLE_MODEL))
        paths = files_in(self.path, run_files.RESULT)
        return [path for path in paths if has_whole_model or path.name != run_files.MODEL_CONFIG_FILE]

    # How work leaves it

    def claim_for_benchmark(self, resume: Path | None) -> Claim:
        """A benchmark takes nothing away, and writes into the first folder that holds no work."""
        subfolder = Path()
        while RunFolder(self.path / subfolder).holds_work():
            subfolder /= run_files.BENCHMARK_FOLDER
        if subfolder.parts:
            notice(f"{self.path} holds a run, so this benchmark is written to {self.path / subfolder}.")
        return Claim(
            resume, str(subfolder), keeps_result=True, keeps_checkpoints=True, clears_outputs=not subfolder.parts
        )

    def make_way(self, claim: Claim) -> None:
        """Before a training. A later resume must not pick up a checkpoint that this one leaves behind."""
        leaving = []
        if not claim.keeps_checkpoints:
            is_own = claim.resume is not None and self.has_checkpoint(claim.resume)
            leaving += self.checkpoints(manifest.step_of(claim.resume) if claim.resume and is_own else -1)
        if self.has_result() and not claim.keeps_result:
            leaving += self._result_files() + [path for path in self._outputs() if path.name != LOG_FILE]
        with writing(self.path):
            if claim.deletes:
                for path in leaving:
                    discard(path)
            elif leaving:
                self._set_aside(leaving)
        if not self.has_result():
            self._promote_outputs()
        if claim.clears_outputs:
            self.discard_outputs(run_files.SCORES if claim.resume else run_files.OUTPUTS)

    def has_checkpoint(self, checkpoint: Path) -> bool:
        return checkpoint.resolve() in [own.resolve() for own in self.checkpoints()]

    def _set_aside(self, paths: list[Path]) -> None:
        """With a copy of the log, whose later lines the training is about to cut."""
        earlier = self._new_earlier_folder()
        has_result = any(path.is_file() for path in paths)
        log = self.path / LOG_FILE if has_result else self.newest_log()
        if log.exists():
            shutil.copy(log, earlier)
        for path in paths:
            path.rename(earlier / path.name)

    def _new_earlier_folder(self) -> Path:
        names = (self.path / f"{run_files.EARLIER_PREFIX}{number}" for number in count(1))
        earlier = next(name for name in names if not name.exists())
        earlier.mkdir()
        notice(f"Work that this run would have replaced is now in {earlier}. Delete that if it is of no use.")
        return earlier

    def copy_scores(self) -> Path:
        """Into a hidden folder, which `keep_scores` takes, or else the caller removes."""
        copy = hidden_beside(self.path / "scores")
        with writing(self.path):
            copy.mkdir()
            for path in files_in(self.path, run_files.SCORES):
                shutil.copy(path, copy)
        return copy

    def keep_scores(self, copy: Path) -> None:
        with writing(self.path):
            copy.replace(self._new_earlier_folder())

    def newest_log(self) -> Path:
        """The one that the checkpoints belong to."""
        in_progress = self.path / IN_PROGRESS / LOG_FILE
        return in_progress if in_progress.exists() else self.path / LOG_FILE

    def _promote_outputs(self) -> None:
        """Once the old weights have gone, the outputs in progress take the place of theirs."""
        in_progress = self.path / IN_PROGRESS
        if not in_progress.is_dir():
            return
        with writing(self.path):
            if (in_progress / LOG_FILE).exists():
                self.discard_outputs()
            for path in files_in(in_progress, run_files.OUTPUTS):
                path.replace(self.path / path.name)
            discard(in_progress)

    def discard_outputs(self, patterns: tuple[str, ...] = run_files.OUTPUTS) -> None:
        """Never the log, which marks the folder as a run's, and which the next training cuts."""
        with writing(self.path):
            for path in set(self._outputs()).intersection(files_in(self.path, patterns)):
                if path.name != LOG_FILE:
                    path.unlink()

    def discard_result(self, *, with_outputs: bool, also_paddlenlps: bool = False) -> None:
        """For new weights to move in, since a reader might prefer old ones of another name.

        `with_outputs`, the old weights' log and scores go too. PaddleNLP lists no files, and saves training_args.bin
        with every model.
        """
        files = self._result_files() if (self.path / manifest.MANIFEST).exists() else []
        if also_paddlenlps and (self.path / "training_args.bin").exists():
            files += files_in(self.path, (*run_files.WHOLE_MODEL, "training_args.bin"))
        with writing(self.path):
            for path in files:
                path.unlink(missing_ok=True)
        if with_outputs:
            self._promote_outputs()

    # Refusals

    def protect(self, role: str, path: Path, folder_key: str = "output_dir") -> None:
        """Refuses to go on if this input could be replaced here. No setting allows that."""
        if self.could_replace(path):
            raise UserError(
                f"Writing into {self.path} would replace {role} that it starts from, {path}. Choose another "
                f"{folder_key}."
            )

    def protect_users_files(self, patterns: tuple[str, ...]) -> None:
        for path in self.users_files(patterns)[:1]:
            raise UserError(
                f"{path} is not from a run, and this run would replace it. Move it, choose another output_dir, or set "
                "overwrite_output_dir."
            )
