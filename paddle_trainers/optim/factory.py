"""The optimizer and the schedule that a run's settings ask for."""

from collections.abc import Callable
from typing import Any

from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.optim.adafactor import Adafactor
from paddle_trainers.optim.adamw import FusedAdamW
from paddle_trainers.optim.schedules import make_schedule, schedule_name

# The keys that only some schedules read: those schedules, and the values that mean "not set".
_SCHEDULE_KEYS = {
    "lr_decay_ratio": (("linear",), (None,)),
    "num_cycles": (("cosine", "cosine_w_restarts"), (None, 0.5)),
    "lr_end": (("polynomial",), (1e-7,)),
    "power": (("polynomial",), (1.0,)),
}


def decay_rule(model: Any) -> Callable[[str], bool]:
    """Weight decay spares biases, the weights of norms, and a parameter whose `decays` is false."""
    decayed = {
        parameter.name
        for path, parameter in model.named_parameters()
        if getattr(parameter, "decays", parameter.ndim > 1 and "bias" not in path and "norm" not in path.lower())
    }
    return decayed.__contains__


def make_optimizer(model: Any, args: Any, schedule: Any, *, adafactor: bool, decays: Callable[[str], bool]) -> Any:
    from paddlenlp.trainer import Trainer, TrainingArguments

    parameters = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    if not parameters:
        raise UserError("Every parameter of the model is frozen. Set stop_gradient to False on those to be trained.")
    for key in ("adam_beta1", "adam_beta2", "adam_epsilon") if adafactor else ():
        if getattr(args, key) != getattr(TrainingArguments, key):
            raise UserError(f"{key} is for AdamW, and adafactor is on. Remove one of the two.")
    cls, options = (Adafactor, dict[str, Any]()) if adafactor else Trainer.get_optimizer_cls_and_kwargs(args)
    if cls is paddle.optimizer.AdamW and not args.use_hybrid_parallel and FusedAdamW.fits(parameters):
        cls = FusedAdamW
    if any(parameter.dtype != paddle.float32 for parameter in parameters):
        options["multi_precision"] = True
    return cls(
        learning_rate=schedule,
        parameters=parameters,
        weight_decay=float(args.weight_decay),
        apply_decay_param_fun=decays,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(args.max_grad_norm) if args.max_grad_norm > 0 else None,
        **options,
    )


def schedule_for(args: Any, name: str | None, steps: int, decay_ratio: float) -> Any:
    name = schedule_name(name or args.lr_scheduler_type.value)
    for key, (readers, unset) in _SCHEDULE_KEYS.items():
        if name not in readers and getattr(args, key, None) not in unset:
            notice(f"{key} has no effect on the {name} schedule.")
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
