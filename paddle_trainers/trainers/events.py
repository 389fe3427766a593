"""A trainer's callbacks, and what is due between two steps."""

from collections.abc import Callable, Iterable, Sequence

import paddle_trainers.framework  # noqa: F401

# isort: split
from paddlenlp.trainer import (
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from paddle_trainers.callbacks.benchmark import BenchmarkCallback
from paddle_trainers.callbacks.reporters import patch_reporter
from paddle_trainers.errors import UserError


class OnEvent(TrainerCallback):
    """For the moments of PaddleNLP's loop that have no method to override, as `OnEvent(on_epoch_begin=action)`."""

    def __init__(self, **actions: Callable[[], None]) -> None:
        for event, action in actions.items():
            setattr(self, event, lambda *_, action=action, **__: action())


def listed_callbacks(callbacks: object) -> list[TrainerCallback]:
    """One may stand for a list of it."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    for callback in listed:
        if not hasattr(callback, "on_init_end"):
            raise UserError(
                f"callbacks has {callback!r:.80}. Each must be a paddlenlp.trainer.TrainerCallback, with methods such "
                "as on_log and on_step_end."
            )
    return listed


def find_benchmark(callbacks: Sequence[TrainerCallback], profiler_options: str | None) -> BenchmarkCallback:
    """The one that the user gave, or a new one."""
    given = (callback for callback in callbacks if isinstance(callback, BenchmarkCallback))
    return next(given, None) or BenchmarkCallback(profiler_options=profiler_options)


def users_callbacks(callbacks: Sequence[TrainerCallback], benchmark: BenchmarkCallback) -> list[TrainerCallback]:
    """Without those whose output ours replaces."""
    return [
        patch_reporter(callback)
        for callback in callbacks
        if callback is not benchmark and not isinstance(callback, PrinterCallback | ProgressCallback)
    ]


def bring_forward(args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
    """What is due at an epoch's end is done with its last step, so that no checkpoint can fall between the two."""
    if control.should_training_stop or control.should_epoch_stop or float(state.epoch).is_integer():
        control.should_log |= args.logging_strategy.value == "epoch"
        control.should_evaluate |= args.evaluation_strategy.value == "epoch"
        control.should_save |= args.save_strategy.value == "epoch"
    if control.should_training_stop:
        control.should_log |= args.logging_strategy.value != "no"
        control.should_evaluate |= bool(args.load_best_model_at_end)  # the last weights may be the best
