"""The optimizer and the schedule that a run's settings ask for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.optim.adafactor import Adafactor
from paddle_trainers.optim.adamw import FusedAdamW
from paddle_trainers.optim.schedules import make_schedule, schedule_name
from paddle_trainers.parallel.parts import STAGE3_PREFIX

# isort: split
from paddlenlp.trainer import Trainer, TrainingArguments


class _ScheduleKey(NamedTuple):
    schedules: tuple[str, ...]  # those that read it
    unset_values: tuple[float | None, ...]


_SCHEDULE_KEYS = {
    "lr_decay_ratio": _ScheduleKey(schedules=("linear",), unset_values=(None,)),
    "num_cycles": _ScheduleKey(schedules=("cosine", "cosine_w_restarts"), unset_values=(None, 0.5)),
    "lr_end": _ScheduleKey(schedules=("polynomial",), unset_values=(1e-7,)),
    "power": _ScheduleKey(schedules=("polynomial",), unset_values=(1.0,)),
}
_ADAMW_KEYS = ("adam_beta1", "adam_beta2", "adam_epsilon")


def decay_rule(model: paddle.nn.Layer) -> Callable[[str], bool]:
    """Whether a parameter of this `name` decays. Biases and norms do not; a parameter's own `decays` wins."""
    decayed = set()
    for path, parameter in model.named_parameters():
        is_weight_matrix = parameter.ndim > 1 and "bias" not in path and "norm" not in path.lower()
        if getattr(parameter, "decays", is_weight_matrix):
            decayed.add(parameter.name)
    return lambda name: name.removeprefix(STAGE3_PREFIX) in decayed


def make_optimizer(
    model: paddle.nn.Layer,
    args: TrainingArguments,
    schedule: paddle.optimizer.lr.LRScheduler | float,
    *,
    adafactor: bool,
    decays: Callable[[str], bool],
) -> paddle.optimizer.Optimizer:
    parameters = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    if not parameters:
        raise UserError("Every parameter of the model is frozen. Set stop_gradient to False on those to be trained.")

    optimizer_class: type[paddle.optimizer.Optimizer]
    options: dict[str, Any] = {}
    if adafactor:
        _refuse_adamw_keys(args)
        optimizer_class = Adafactor
    else:
        optimizer_class, options = Trainer.get_optimizer_cls_and_kwargs(args)
        if optimizer_class is paddle.optimizer.AdamW and FusedAdamW.fits(parameters):
            optimizer_class = FusedAdamW
    if any(parameter.dtype != paddle.float32 for parameter in parameters):
        options["multi_precision"] = True
    return optimizer_class(
        learning_rate=schedule,
        parameters=parameters,
        weight_decay=float(args.weight_decay),
        apply_decay_param_fun=decays,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(args.max_grad_norm) if args.max_grad_norm > 0 else None,
        **options,
    )


def _refuse_adamw_keys(args: TrainingArguments) -> None:
    for key in _ADAMW_KEYS:
        if getattr(args, key) != getattr(TrainingArguments, key):
            raise UserError(f"{key} is for AdamW, and adafactor is on. Remove one of the two.")


def schedule_for(
    args: TrainingArguments, name: str | None, steps: int, decay_ratio: float
) -> paddle.optimizer.lr.LRScheduler:
    """The schedule of this `name`, or else of `args.lr_scheduler_type`, over `steps` updates."""
    name = schedule_name(name or args.lr_scheduler_type.value)
    for key_name, key in _SCHEDULE_KEYS.items():
        is_set = getattr(args, key_name, None) not in key.unset_values
        if is_set and name not in key.schedules:
            notice(f"{key_name} has no effect on the {name} schedule.")
    return make_schedule(
        name,
        learning_rate=args.learning_rate,
        total_steps=steps,
        warmup_steps=args.warmup_steps if args.warmup_steps > 0 else args.warmup_ratio * steps,
        decay_ratio=decay_ratio,
        num_cycles=args.num_cycles,
        lr_end=args.lr_end,
        power=args.power,
    )
