"""PaddleNLP's saving and resuming hooks, on our checkpoints. Only this module and base.py use its private methods."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from enum import Enum
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import EarlyStoppingCallback, Trainer

from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.checkpoint import contents, folder, manifest
from paddle_trainers.checkpoint.manifest import GENERATION_FILE, PROGRESS_FILE, SETTINGS_FILE, STATE_FILE
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.config.trainer import TrainerSettings
from paddle_trainers.console import is_first_rank, notice, say
from paddle_trainers.data.batching.loaders import is_stream
from paddle_trainers.errors import UserError
from paddle_trainers.parallel.ranks import on_first_rank, together
from paddle_trainers.storage import read_json_object, write_json
from paddle_trainers.totals import Totals

Method = TypeVar("Method", bound=Callable[..., Any])
_SECRETS = ("wandb_api_key", "wandb_http_proxy")
# These may change between a checkpoint and its resumption, but the run then differs from an unbroken one.
SHAPING = (
    *("learning_rate", "lr_scheduler", "lr_decay_ratio", "decay_steps", "warmup_steps", "warmup_ratio", "weight_decay"),
    *("max_grad_norm", "adam_beta1", "adam_beta2", "label_smoothing", "neftune", "max_steps", "num_train_epochs"),
    *("adam_epsilon", "neftune_noise_alpha", "lora_dropout", "lora_plus_scale", "num_cycles", "lr_end", "power"),
)
# What a model computes depends on these keys of its config, beyond its weights.
_MODEL_KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "rms_norm_eps", "rope_theta"),
    *("rope_scaling", "rope_scaling_type", "rope_scaling_factor"),
)


def unless_model_parallel(method: Method) -> Method:
    """Where the model itself is split over ranks, PaddleNLP's method of the same name runs instead."""

    @wraps(method)
    def choose(self: Any, *arguments: Any, **named: Any) -> Any:
        chosen = getattr(Trainer, method.__name__) if self.model_parallel else method
        return chosen(self, *arguments, **named)

    return cast(Method, choose)


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    return np.asarray(value).tolist() if isinstance(value, np.ndarray | np.generic | paddle.Tensor) else str(value)


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_plain, skipkeys=True), parse_constant=str)


@dataclass
class Progress:
    """What a resumed run needs besides the weights, the optimizer and PaddleNLP's TrainerState."""

    whole: Totals = field(default_factory=Totals)
    unlogged: Totals = field(default_factory=Totals)
    log_lines: int = 0
    best_step: int | None = None
    stopped_early: bool = False


class PersistentTrainer(Trainer):
    settings: TrainerSettings
    progress: Progress
    owns_scheduler = False

    @property
    def model_parallel(self) -> str | None:
        return model_parallel_mode(self.args)

    @property
    def output_dir(self) -> Path:
        return Path(self.args.output_dir)

    def config(self) -> dict[str, Any]:
        """Every setting, as JSON values."""
        names = (f.name for f in fields(self.args) if f.name not in _SECRETS and hasattr(self.args, f.name))
        return as_json({**asdict(self.settings), **{name: getattr(self.args, name) for name in names}})

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a checkpoint to continue this run."""
        args, data = self.args, self.train_dataset
        shapes = [(name, list(p.shape), p.stop_gradient) for name, p in self.model.named_parameters()]
        lora = [f"rank {x.spec.rank}, scale {x.spec.scale:g}" for x in lora_layers(self.model).values()]
        config = getattr(self.model, "config", None)
        rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size
        return {
            **{f"model_{key}": as_json(getattr(config, key, None) or "unset") for key in _MODEL_KEYS},
            "lora": f"{lora[0]}, on {len(lora)} layers" if lora else "off",
            "trained_parameters": sum(int(np.prod(shape)) for _, shape, frozen in shapes if not frozen),
            "model_shape": hashlib.sha256(repr(shapes).encode()).hexdigest()[:16],
            "model_starting_weights": getattr(self.model, "base_digest", None),
            "train_rows": None if is_stream(data) else len(data),
            "train_data": getattr(data, "fingerprint", None),
            "global_batch_size": rows,
            "dataloader_drop_last": args.dataloader_drop_last,
            "seed": args.seed,
            "sortish_sampler": self.settings.sortish_sampler,
            "optimizer": "adafactor" if self.settings.adafactor else _plain(args.optim),
        }

    def reshaped(self, saved: Path) -> list[str]:
        """How the settings that shape the training differ from those of a checkpoint or a result."""
        old, new = read_json_object(saved / SETTINGS_FILE), self.config()
        both = [key for key in SHAPING if key in old and key in new]
        return [f"{key} was {old[key]!r} and is now {new[key]!r}" for key in both if old[key] != new[key]]

    def facts(self) -> dict[str, Any]:
        """What the manifest says of the run. `chat` tells `generate` how prompts were laid out."""
        return {
            "step": self.state.global_step,
            "run": self.identity(),
            "chat": getattr(self.train_dataset, "chat", None),
        }

    def find_checkpoint(self, asked: str | Path | bool | None) -> str | None:
        """The checkpoint to resume, checked. True asks for the newest whole one in output_dir, if there is any."""
        if not asked:
            return None
        if self.model_parallel:
            named = None if asked is True else Path(asked)
            found = on_first_rank(lambda: manifest.handed_over_checkpoint(self.output_dir, named))
            return str(found) if found else None

        def find() -> Path | None:
            if asked is True:
                return manifest.newest_whole_checkpoint(self.output_dir)
            manifest.verify_checkpoint(Path(asked))
            return Path(asked)

        if (found := on_first_rank(find)) is None:
            return None
        if changed := manifest.differences(manifest.read_manifest(found)["run"], self.identity()):
            raise UserError(
                f"{found} belongs to another run: {'; '.join(changed)}. Restore what changed, choose another "
                "output_dir, or set overwrite_output_dir to start anew."
            )
        if changed := self.reshaped(found):
            notice(f"Resuming with other settings: {'; '.join(changed)}.")
        return str(found)

    def how_to_resume(self) -> str:
        """A sentence, with a leading space. Either of these settings would pass over the newest checkpoint."""
        drop = [name for name in ("overwrite_output_dir", "resume_from_checkpoint") if getattr(self.args, name)]
        return f" Run the same command again{' without ' if drop else ''}{' and '.join(drop)} to resume."

    def clear_old_checkpoints(self) -> None:
        """Before a fresh start: a later resume must not pick up an earlier run's checkpoint."""
        steps = manifest.checkpoint_steps(self.output_dir)
        if self.args.overwrite_output_dir:
            for step in steps:
                folder.discard(manifest.checkpoint_folder(self.output_dir, step))
        elif steps:
            notice(
                f"{self.output_dir} holds checkpoints of an earlier run, which this one replaces as it reaches their "
                "steps. Call train(resume_from_checkpoint=True) to continue that run."
            )

    def _stoppers(self) -> list[Any]:
        return [c for c in self.callback_handler.callbacks if isinstance(c, EarlyStoppingCallback)]

    def write_model(self, target: Path) -> None:
        if is_first_rank():
            contents.save_weights(self.model, target, self.state.global_step)
            write_json(target / SETTINGS_FILE, self.config())
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(str(target))
            stop_ids = getattr(self.train_dataset, "stop_ids", None)
            if stop_ids and not getattr(self.model.config, "is_encoder_decoder", False):
                write_json(target / GENERATION_FILE, {"eos_token_id": list(stop_ids)})

    def read_model(self, source: Path) -> None:
        contents.load_weights(self.model, source)

    @unless_model_parallel
    def save_model(self, output_dir: str | None = None, merge_tensor_parallel: bool = False) -> None:
        """Writes the weights, the tokenizer and the settings. Call it on every rank."""
        folder.publish_result(Path(output_dir or self.output_dir), self.write_model, self.facts())

    def _write_checkpoint(self, target: Path) -> None:
        self.write_model(target)
        if self.args.data_parallel_rank == 0:  # the others hold copies
            contents.save_optimizer(self.model, self.optimizer, target, self.args.sharding_parallel_rank)
        if is_first_rank():
            write_json(target / STATE_FILE, as_json(asdict(replace(self.state, best_model_checkpoint=None))))
            state = {
                "scheduler": self.lr_scheduler.state_dict(),
                "scaler": self.scaler.state_dict() if self.do_grad_scaling else None,
                "patience_used": [stopper.early_stopping_patience_counter for stopper in self._stoppers()],
            }
            write_json(target / PROGRESS_FILE, as_json({**asdict(self.progress), **state}))

    def _save_checkpoint(self, model: Any, metrics: Any = None) -> None:
        step, best, limit = self.state.global_step, self.progress.best_step, self.args.save_total_limit
        target = manifest.checkpoint_folder(self.output_dir, step)
        if self.model_parallel:
            together(lambda: Trainer._save_checkpoint(self, model, metrics))
            on_first_rank(lambda: write_json(target / PROGRESS_FILE, as_json(asdict(self.progress))))
            return
        folder.publish_checkpoint(target, self._write_checkpoint, self.facts())
        on_first_rank(lambda: folder.rotate(self.output_dir, limit, step, best))

    def saved_step(self, checkpoint: str | None) -> int:
        return read_json_object(Path(checkpoint) / STATE_FILE)["global_step"] if checkpoint else 0

    def read_progress(self, checkpoint: str | None) -> Progress:
        if checkpoint is None:
            return Progress()
        saved = read_json_object(Path(checkpoint) / PROGRESS_FILE)
        progress = Progress(**{f.name: saved[f.name] for f in fields(Progress)})
        progress.whole, progress.unlogged = Totals(**saved["whole"]), Totals(**saved["unlogged"])
        return progress

    @unless_model_parallel
    def _load_from_checkpoint(self, checkpoint: str | None = None) -> None:
        if checkpoint is not None:
            say(f"Resuming from {checkpoint}.")
            self.read_model(Path(checkpoint))

    @unless_model_parallel
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        contents.load_optimizer(self.model, self.optimizer, Path(checkpoint))
        saved = read_json_object(Path(checkpoint) / PROGRESS_FILE)
        if self.owns_scheduler:
            self.lr_scheduler.step(saved["scheduler"]["last_epoch"])
        else:
            self.lr_scheduler.set_state_dict(saved["scheduler"])
        if self.do_grad_scaling and saved["scaler"]:
            self.scaler.load_state_dict({**saved["scaler"], "scale": np.array(saved["scaler"]["scale"], np.float32)})
        for stopper, used in zip(self._stoppers(), saved["patience_used"], strict=False):
            stopper.early_stopping_patience_counter = used

    @unless_model_parallel
    def _load_rng_state(self, checkpoint: str) -> None:
        """Nothing to load: each step seeds the generators from its own number."""

    def best_checkpoint(self, resumed: str | None) -> Path | None:
        """In output_dir, or beside the checkpoint that the run resumed from."""
        if self.progress.best_step is None:
            return None
        places = [self.output_dir, Path(resumed).parent] if resumed else [self.output_dir]
        candidates = [manifest.checkpoint_folder(place, self.progress.best_step) for place in places]
        return next((path for path in candidates if path.exists()), candidates[0])
