"""`report_to`: PaddleNLP's reporters, checked early, and with VisualDL's mended."""

from importlib.util import find_spec
from typing import Any

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer.integrations import INTEGRATION_TO_CALLBACK, VisualDLCallback

from paddle_trainers.errors import UserError, nearest

_PACKAGES = {"visualdl": "visualdl", "tensorboard": "tensorboardX", "wandb": "wandb"}


def check_reporters(names: list[str]) -> None:
    for name in names:
        if name not in INTEGRATION_TO_CALLBACK:
            raise UserError(
                f"report_to has {name!r}.{nearest(name, _PACKAGES)} It takes {', '.join(_PACKAGES)} or none."
            )
        if name in _PACKAGES and find_spec(_PACKAGES[name]) is None:
            raise UserError(
                f"report_to={name} needs a package that is not installed. Run: pip install {_PACKAGES[name]}"
            )


class VisualDLReporter(VisualDLCallback):
    def _init_summary_writer(self, args: Any, log_dir: str | None = None) -> None:
        """VisualDL puts a boolean setting into an integer field, which current protobuf refuses; give it text."""
        super()._init_summary_writer(args, log_dir)
        add = self.vdl_writer.add_hparams

        def add_hparams(settings: dict[str, Any], metrics_list: list[str]) -> None:
            add({name: str(x) if isinstance(x, bool) else x for name, x in settings.items()}, metrics_list)

        self.vdl_writer.add_hparams = add_hparams

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        """PaddleNLP's drops an evaluation that comes before or after training."""
        outside = self.vdl_writer is None and args.process_index == 0
        if outside:
            self._init_summary_writer(args)
        super().on_log(args, state, control, logs, **kwargs)
        if outside:
            self.on_train_end(args, state, control)


def patch_reporter(callback: Any) -> Any:
    is_stock = type(callback) is VisualDLCallback and callback.vdl_writer is None
    return VisualDLReporter() if is_stock else callback
