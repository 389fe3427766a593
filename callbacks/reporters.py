"""`report_to`: PaddleNLP's reporters, checked early, and with two faults of VisualDL's fixed."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from paddlenlp.trainer.integrations import INTEGRATION_TO_CALLBACK, VisualDLCallback

from paddle_trainers.errors import UserError, nearest

if TYPE_CHECKING:
    from visualdl import LogWriter

_PACKAGES = {"visualdl": "visualdl", "tensorboard": "tensorboardX", "wandb": "wandb"}


def check_reporters(names: list[str]) -> None:
    for name in names:
        if name not in INTEGRATION_TO_CALLBACK:
            raise UserError(
                f"report_to has {name!r}.{nearest(name, _PACKAGES)} It takes {', '.join(_PACKAGES)} or none."
            )
        package = _PACKAGES.get(name)
        if package is not None and find_spec(package) is None:
            raise UserError(f"report_to={name} needs a package that is not installed. Run: pip install {package}")


def patch_reporter(callback: TrainerCallback) -> TrainerCallback:
    """Ours in place of PaddleNLP's VisualDL callback, unless the user gave that a writer. Any other as it is."""
    if type(callback) is VisualDLCallback and callback.vdl_writer is None:
        return VisualDLReporter()
    return callback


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
