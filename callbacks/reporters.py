"""`report_to`: PaddleNLP's reporters, checked early, kept from secrets, and with their faults fixed."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING
from unittest import mock

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from paddlenlp.trainer.integrations import VisualDLCallback, WandbCallback, is_wandb_available

from paddle_trainers.config.inherited import SECRET_KEYS
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.home import writable_home
from paddle_trainers.redaction import redact

if TYPE_CHECKING:
    from visualdl import LogWriter

_PACKAGES = {"visualdl": "visualdl", "tensorboard": "tensorboardX", "wandb": "wandb"}


def prepare_reporters(args: TrainingArguments) -> None:
    """Checks `report_to`, and moves the secrets from `args` to the environment.

    Each reporter records all of `args`, and PaddleNLP's checkpoints hold a pickle of them.
    """
    for name, variable in SECRET_KEYS.items():
        if getattr(args, name):
            os.environ[variable] = getattr(args, name)
            setattr(args, name, None)
    for name in args.report_to:
        _check_reporter(name)
    if "wandb" in args.report_to and not is_wandb_available():
        notice("Nothing is reported to wandb, since WANDB_DISABLED is set.")
        args.report_to = [name for name in args.report_to if name != "wandb"]
    if "visualdl" in args.report_to:
        with writable_home():
            import_module("visualdl")


def _check_reporter(name: str) -> None:
    if name not in _PACKAGES:
        raise UserError(f"report_to has {name!r}.{nearest(name, _PACKAGES)} It takes {', '.join(_PACKAGES)} or none.")
    if find_spec(_PACKAGES[name]) is None:
        raise UserError(f"report_to={name} needs a package that is not installed. Run: pip install {_PACKAGES[name]}")


def patch_reporter(callback: TrainerCallback) -> TrainerCallback:
    """Ours in place of PaddleNLP's, unless the user gave that a writer. Any other as it is."""
    if type(callback) is VisualDLCallback and callback.vdl_writer is None:
        return VisualDLReporter()
    if type(callback) is WandbCallback:
        return WandbReporter()
    return callback


class WandbReporter(WandbCallback):
    """A resumed run goes on in its wandb run, whose id the checkpoints keep in trainer_state.json."""

    def setup(self, args: TrainingArguments, state: TrainerState, model: paddle.nn.Layer, **kwargs: object) -> None:
        import wandb

        if state.is_world_process_zero and wandb.run is None:
            earlier_id = (state.trial_params or {}).get(_wandb_id_key(args))
            os.makedirs(args.logging_dir, exist_ok=True)  # or wandb warns
            # wandb records the command line, in its files and on its server.
            with mock.patch.object(sys, "argv", redact("\n".join(sys.argv)).split("\n")):
                wandb.init(
                    project=os.environ.get("WANDB_PROJECT", "PaddleNLP"),
                    name=None if args.run_name == args.output_dir else args.run_name,
                    dir=args.logging_dir,
                    id=os.environ.get("WANDB_RUN_ID", earlier_id),
                    resume="allow" if earlier_id else None,
                )
        super().setup(args, state, model, **kwargs)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        import wandb

        super().on_train_begin(args, state, control, **kwargs)
        if wandb.run is not None:
            state.trial_params = {_wandb_id_key(args): wandb.run.id}


def _wandb_id_key(args: TrainingArguments) -> str:
    """It names the folder, since a run that starts from another's checkpoint is a run of its own."""
    return f"wandb_id of {os.path.realpath(args.output_dir)}"


class VisualDLReporter(VisualDLCallback):
    """Opens `vdl_writer` itself, before PaddleNLP's methods would."""

    vdl_writer: "LogWriter | None"

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.vdl_writer is None and state.is_world_process_zero:
            self.vdl_writer = _open_visualdl_writer(args.logging_dir)
        super().on_train_begin(args, state, control, **kwargs)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float] | None = None,
        **kwargs: object,
    ) -> None:
        """PaddleNLP's drops an evaluation that comes before or after training."""
        outside_training = self.vdl_writer is None and args.process_index == 0
        if outside_training:
            self.vdl_writer = _open_visualdl_writer(args.logging_dir)
        super().on_log(args, state, control, logs, **kwargs)
        if outside_training:
            self.on_train_end(args, state, control)  # closes the writer


def _open_visualdl_writer(logging_dir: str) -> "LogWriter":
    from visualdl import LogWriter

    class BooleansAsTextWriter(LogWriter):
        def add_hparams(
            self, hparams_dict: dict[str, object], metrics_list: list[str], walltime: int | None = None
        ) -> None:
            """VisualDL puts a boolean setting into an integer field, which current protobuf refuses."""
            hparams = {name: str(value) if isinstance(value, bool) else value for name, value in hparams_dict.items()}
            super().add_hparams(hparams, metrics_list, walltime)

    return BooleansAsTextWriter(logdir=logging_dir)
