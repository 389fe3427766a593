"""Saves a run's checkpoints and its result, finds the checkpoint to resume, and restores the run from it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import EarlyStoppingCallback, TrainerState, TrainingArguments
from paddlenlp.trainer.trainer_callback import CallbackHandler
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from paddle_trainers.checkpoint import contents, folder, manifest, split_weights
from paddle_trainers.checkpoint.identity import as_json
from paddle_trainers.checkpoint.manifest import PROGRESS_FILE, SETTINGS_FILE, STATE_FILE, FileEntries
from paddle_trainers.checkpoint.released_data import DATA_RULES, identity_today
from paddle_trainers.checkpoint.run_folder import Claim, RunFolder
from paddle_trainers.config.inherited import has_paddlenlp_checkpoints, model_parallel_mode
from paddle_trainers.console import is_first_rank, notice, say
from paddle_trainers.data.batching.loaders import Dataset
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.weights import GENERATION_CONFIG_FILE
from paddle_trainers.parallel.ranks import on_first_rank, together
from paddle_trainers.run_files import LOG_FILE
from paddle_trainers.storage import read_json_object, write_json
from paddle_trainers.totals import Totals

# A checkpoint's folder, or True for the newest whole one in output_dir, if there is any.
Resume: TypeAlias = str | Path | bool | None


@dataclass
class Progress:
    """What a resumed run needs besides the weights, the optimizer and PaddleNLP's TrainerState.

    The names of these fields, and of those of Totals, are the keys of progress.json.
    """

    whole: Totals = field(default_factory=Totals)  # since the first step
    unlogged: Totals = field(default_factory=Totals)  # since the last log
    log_lines: int = 0
    best_step: int | None = None
    stopped_early: bool = False
    evaluation_due: bool = False  # a signal cut this step's evaluation short

    @classmethod
    def read(cls, checkpoint: Path) -> "Progress":
        saved = read_json_object(checkpoint / PROGRESS_FILE)
        return cls(
            whole=Totals(**saved["whole"]),
            unlogged=Totals(**saved["unlogged"]),
            log_lines=saved["log_lines"],
            best_step=saved["best_step"],
            stopped_early=saved["stopped_early"],
            evaluation_due=saved.get("evaluation_due", False),
        )


class CheckpointedTrainer(Protocol):
    """The members of a trainer that are saved and restored."""

    args: TrainingArguments
    model: paddle.nn.Layer
    tokenizer: PretrainedTokenizerBase | TextTokenizer | None
    train_dataset: Dataset | None
    optimizer: paddle.optimizer.Optimizer
    lr_scheduler: paddle.optimizer.lr.LRScheduler
    owns_scheduler: bool
    do_grad_scaling: bool
    scaler: paddle.amp.GradScaler
    state: TrainerState
    callback_handler: CallbackHandler
    progress: Progress

    def identity(self) -> dict[str, object]: ...

    def config(self) -> dict[str, object]: ...

    def own_parameters(self) -> list[paddle.Tensor]: ...

    def save_task_state(self, folder: Path) -> None: ...


class Checkpointer:
    """Every rank makes the same calls. With `by_paddlenlp`, PaddleNLP saves and loads the state in its own files."""

    def __init__(self, trainer: CheckpointedTrainer) -> None:
        self.trainer = trainer
        self.claim = Claim(None)  # that of the present or last training
        self.granted: Claim | None = None  # for the next one, by a command that has checked the folder itself
        self._owns_folder = False  # whether this trainer has trained or saved there

    @property
    def output_dir(self) -> Path:
        return Path(self.trainer.args.output_dir)

    @property
    def outputs_folder(self) -> Path:
        """Where the log, the timings and the records go: `output_dir`, unless that holds a result with its own."""
        return self.output_dir / self.claim.subfolder

    @property
    def resumed(self) -> Path | None:
        """The checkpoint that the training began from."""
        return self.claim.resume

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.output_dir)

    @property
    def by_paddlenlp(self) -> bool:
        return has_paddlenlp_checkpoints(self.trainer.args)

    # Starting

    def begin(self, asked: Resume, *, is_benchmark: bool) -> None:
        """Called as training begins. Leaves in the folder only what belongs with it."""
        self.claim = self.granted or self._claim_from_python(self.find(asked), is_benchmark)
        self.granted = None
        if self.resumed and self.by_paddlenlp:
            self._keep_last_step_rule(self.resumed)
        elif self.resumed:
            changes = self.setting_changes(self.resumed)
            if changes:
                notice(f"Resuming with other settings: {'; '.join(changes)}.")
        on_first_rank(lambda: self.folder.make_way(self.claim))
        self._owns_folder = not is_benchmark

    def _claim_from_python(self, resume: Path | None, is_benchmark: bool) -> Claim:
        """A program is refused nothing that a command would be, since its calls are orders. It loses nothing either."""
        if is_benchmark:
            return on_first_rank(lambda: self.folder.claim_for_benchmark(resume))
        base = self._needed_base()
        if base == self.output_dir.resolve():
            return Claim.beside_result(resume) if on_first_rank(self.folder.has_result) else Claim(resume)
        if base is not None:
            self.folder.protect("the base model", base)
        source = getattr(self.trainer.model, "loaded_from", None)
        is_loaded_from_here = source is not None and not self._owns_folder and self.folder.could_replace(source)
        deletes = self.trainer.args.overwrite_output_dir and not is_loaded_from_here
        keeps_result = self._owns_folder or (not deletes and on_first_rank(lambda: self._repeats_result(resume)))
        return Claim(resume, keeps_result=keeps_result, deletes=deletes)

    def _needed_base(self) -> Path | None:
        """The local folder of the model that the saved weights will add to, if there is one."""
        name = getattr(self.trainer.model, "base_name", None)
        return Path(name) if name and Path(name).is_absolute() and contents.needs_base(self.trainer.model) else None

    def _repeats_result(self, resume: Path | None) -> bool:
        """Whether resuming leads to the folder's result once more."""
        if resume is None or not self.folder.has_checkpoint(resume):
            return False
        result = self.folder.result()
        return result is not None and not manifest.setting_changes(result.settings, self.trainer.config())

    def _keep_last_step_rule(self, checkpoint: Path) -> None:
        """Which rows come next depends on it. Release 0.1.0 records none, and always dropped a short last step."""
        args = self.trainer.args
        dropped = read_json_object(checkpoint / PROGRESS_FILE).get("dataloader_drop_last", True)
        if dropped != args.dataloader_drop_last:
            notice(f"Resuming with dataloader_drop_last={dropped}, as the run began.")
            args.dataloader_drop_last = dropped

    def find(self, asked: Resume) -> Path | None:
        """The checkpoint to resume, once it is known to be whole and to belong to this run. Changes nothing."""
        args = self.trainer.args
        uses_checkpoints = args.save_strategy.value != "no" or asked is True
        if args.world_size > 1 and uses_checkpoints and not self.by_paddlenlp:
            folder.require_shared(self.output_dir)
        if not asked:
            return None
        named = None if asked is True else Path(asked)
        if self.by_paddlenlp:
            return on_first_rank(lambda: manifest.paddlenlp_checkpoint(self.output_dir, named))
        if named is not None:
            together(lambda: manifest.verify_checkpoint(named, check=lambda *_: None))  # that every rank sees it
        found = manifest.whole_checkpoint(self.output_dir, named, folder.check_on_all_ranks)
        if found is None:
            return None
        self._check_layout(found)
        changes = on_first_rank(lambda: self.identity_changes(found))
        if changes:
            raise UserError(
                f"{found} belongs to another run: {'; '.join(changes)}. Restore what changed, choose another "
                "output_dir, or set overwrite_output_dir to start anew."
            )
        return found

    def _check_layout(self, checkpoint: Path) -> None:
        layouts = [manifest.read_manifest(checkpoint).get("split"), split_weights.split_layout(self.trainer.args)]
        if layouts[0] != layouts[1]:
            old, new = (layout or "the whole model on each rank" for layout in layouts)
            raise UserError(
                f"{checkpoint} was saved with {old}, and this run has {new}. Restore that, or to go on from its "
                "weights, give it as model_name_or_path with another output_dir."
            )

    def identity_changes(self, saved: Path) -> list[str]:
        """What makes a checkpoint or a result another run's."""
        recorded = identity_today(saved, self.trainer.train_dataset, self.trainer.config())
        return manifest.differences(recorded, self.trainer.identity())

    def setting_changes(self, saved: Path) -> list[str]:
        return manifest.setting_changes(read_json_object(saved / SETTINGS_FILE), self.trainer.config())

    def resumed_step(self) -> int:
        return manifest.step_of(self.resumed) if self.resumed else 0

    def how_to_resume(self) -> str:
        # Either of these settings would pass over the newest checkpoint.
        names = [
            name for name in ("overwrite_output_dir", "resume_from_checkpoint") if getattr(self.trainer.args, name)
        ]
        without = f" without {' and '.join(names)}" if names else ""
        return f"Run the same command again{without} to resume."

    # Saving

    @contextmanager
    def saving_result(self, target: Path) -> Iterator[bool]:
        """Around the writing of final weights. Yields whether the outputs in progress are to move up with them."""
        if self._needed_base() == target.resolve():
            raise UserError(f"Saving into {target} would replace the adapter's base model. Save into another folder.")
        is_output_dir = target.resolve() == self.output_dir.resolve()
        if not (is_output_dir and self._owns_folder):
            on_first_rank(lambda: self._set_other_run_aside(RunFolder(target)))
        with_outputs = is_output_dir and self.claim.replaces_result
        yield with_outputs
        self._owns_folder |= is_output_dir
        if with_outputs:
            self.claim = replace(self.claim, subfolder="")

    def _set_other_run_aside(self, target: RunFolder) -> None:
        """Its log and scores would not belong with these weights. Weights that are alone are simply replaced."""
        log = target.path / LOG_FILE
        if target.has_result() and log.exists():
            target.make_way(Claim(None))
            log.unlink()

    def save_result(self, target: Path, *, with_outputs: bool) -> None:
        folder.publish_result(target, self._write_model, self._manifest_entries(), with_outputs=with_outputs)

    def save_checkpoint(self) -> None:
        step = self.trainer.state.global_step
        target = manifest.checkpoint_folder(self.output_dir, step)
        folder.publish_checkpoint(target, self._write_checkpoint, self._manifest_entries())
        limit = self.trainer.args.save_total_limit
        on_first_rank(lambda: folder.rotate(self.output_dir, limit, step, self.trainer.progress.best_step))

    def complete_paddlenlp_checkpoint(self) -> None:
        """Adds our progress to the checkpoint that PaddleNLP has just written, which also marks it as finished."""
        target = manifest.checkpoint_folder(self.output_dir, self.trainer.state.global_step)
        progress = {**asdict(self.trainer.progress), "dataloader_drop_last": self.trainer.args.dataloader_drop_last}
        on_first_rank(lambda: write_json(target / PROGRESS_FILE, as_json(progress)))

    def _manifest_entries(self) -> dict[str, object]:
        layout = split_weights.split_layout(self.trainer.args)
        return {
            **({"split": layout} if layout else {}),
            "step": self.trainer.state.global_step,
            "run": self.trainer.identity(),
            "chat": getattr(self.trainer.train_dataset, "chat", None),  # tells `generate` how prompts were laid out
            "data_rules": DATA_RULES,
        }

    def _write_model(self, target: Path) -> FileEntries:
        trainer = self.trainer
        step = trainer.state.global_step
        written: FileEntries = {}
        if model_parallel_mode(trainer.args):
            written = split_weights.save_weights(trainer.model, trainer.args, target, step)
        elif is_first_rank():
            written = contents.save_weights(trainer.model, target, step)
        if is_first_rank():
            self._write_settings(target)
            trainer.save_task_state(target)
        return written

    def _write_settings(self, target: Path) -> None:
        trainer = self.trainer
        write_json(target / SETTINGS_FILE, trainer.config())
        if trainer.tokenizer is not None:
            trainer.tokenizer.save_pretrained(str(target))
        stop_ids = getattr(trainer.train_dataset, "stop_ids", None)
        if stop_ids and not family_of_model(trainer.model).is_encoder_decoder:
            write_json(target / GENERATION_CONFIG_FILE, {"eos_token_id": list(stop_ids)})

    def _write_checkpoint(self, target: Path) -> FileEntries:
        trainer = self.trainer
        written = self._write_model(target)
        if trainer.args.data_parallel_rank == 0:  # the others hold copies
            shard = trainer.args.sharding_parallel_rank
            written |= contents.save_optimizer(trainer.model, trainer.optimizer, target, shard, self._optimizer_share())
        if is_first_rank():
            self._write_progress(target)
        return written

    def _optimizer_share(self) -> contents.OptimizerShare:
        return contents.OptimizerShare(self.trainer.own_parameters(), split_weights.part_name(self.trainer.args))

    def _write_progress(self, target: Path) -> None:
        trainer = self.trainer
        write_json(target / STATE_FILE, as_json(asdict(replace(trainer.state, best_model_checkpoint=None))))
        progress = {
            **asdict(trainer.progress),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "scaler": trainer.scaler.state_dict() if trainer.do_grad_scaling else None,
            "patience_used": self.patience_used(),
        }
        write_json(target / PROGRESS_FILE, as_json(progress))

    def patience_used(self) -> list[int]:
        return [callback.early_stopping_patience_counter for callback in self._early_stoppers()]

    def set_patience_used(self, counts: Sequence[int]) -> None:
        for callback, used in zip(self._early_stoppers(), counts, strict=False):
            callback.early_stopping_patience_counter = used

    def _early_stoppers(self) -> list[EarlyStoppingCallback]:
        callbacks = self.trainer.callback_handler.callbacks
        return [callback for callback in callbacks if isinstance(callback, EarlyStoppingCallback)]

    # Restoring

    def load_weights(self, checkpoint: Path) -> None:
        say(f"Resuming from {checkpoint}.")
        self.fill_model(checkpoint)

    def fill_model(self, checkpoint: Path) -> None:
        load = split_weights.load_weights if model_parallel_mode(self.trainer.args) else contents.load_weights
        load(self.trainer.model, checkpoint)

    def load_training_state(self, checkpoint: Path) -> None:
        """The optimizer, the schedule, the loss scale and the patience."""
        trainer = self.trainer
        contents.load_optimizer(trainer.model, trainer.optimizer, checkpoint, self._optimizer_share())
        saved = read_json_object(checkpoint / PROGRESS_FILE)
        if trainer.owns_scheduler:  # it follows today's settings, from the saved step on
            trainer.lr_scheduler.step(saved["scheduler"]["last_epoch"])
        else:
            trainer.lr_scheduler.set_state_dict(saved["scheduler"])
        if trainer.do_grad_scaling and saved["scaler"]:
            scale = np.array(saved["scaler"]["scale"], np.float32)
            trainer.scaler.load_state_dict({**saved["scaler"], "scale": scale})
        self.set_patience_used(saved["patience_used"])

    def best_checkpoint(self) -> Path | None:
        """In output_dir, or beside the checkpoint that the run resumed from."""
        step = self.trainer.progress.best_step
        if step is None:
            return None
        places = [self.output_dir, self.resumed.parent] if self.resumed else [self.output_dir]
        candidates = [manifest.checkpoint_folder(place, step) for place in places]
        return next((path for path in candidates if path.exists()), candidates[0])

    def load_best_weights(self, best: Path) -> None:
        on_first_rank(lambda: manifest.verify(best, optimizer=False))
        say(f"Loading the best weights, from {best}.")
        self.fill_model(best)
