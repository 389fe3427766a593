"""Learning-rate schedules, equal to those of `transformers` from step 0 to the last step."""

import math
from collections.abc import Callable

from paddle_trainers.console import notice
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import paddle

SCHEDULES = ("linear", "cosine", "cosine_w_restarts", "polynomial", "constant", "constant_w_warmup")
# As `lr_scheduler_type` spells them in PaddleNLP and in `transformers`.
_OTHER_NAMES = {"constant_with_warmup": "constant_w_warmup", "cosine_with_restarts": "cosine_w_restarts"}
_DEFAULT_CYCLES = {"cosine": 0.5, "cosine_w_restarts": 1.0}


def schedule_name(name: str) -> str:
    """Our name for a schedule, given ours, PaddleNLP's, or a member of PaddleNLP's `SchedulerType`."""
    name = str(getattr(name, "value", name))
    name = _OTHER_NAMES.get(name, name)
    if name not in SCHEDULES:
        raise UserError(
            f"There is no learning-rate schedule {name!r}.{nearest(name, SCHEDULES)} "
            f"Set lr_scheduler to one of: {', '.join(SCHEDULES)}."
        )
    return name


def _require(holds: bool, key: str, value: float, rule: str) -> None:
    if not (holds and math.isfinite(value)):
        raise UserError(f"{key} is {value}, which the learning-rate schedule cannot use. Make it {rule}.")


def _decay(
    name: str, learning_rate: float, decay_ratio: float, num_cycles: float | None, lr_end: float, power: float
) -> Callable[[float], float]:
    """The rate's factor after warm-up, as a function of progress from 0 to 1."""
    if name == "linear":
        _require(0 <= decay_ratio <= 1, "lr_decay_ratio", decay_ratio, "a number from 0 to 1")
        return lambda progress: 1 - (1 - decay_ratio) * progress
    if name == "polynomial":
        _require(0 <= lr_end < learning_rate, "lr_end", lr_end, f"0 or more, and below learning_rate ({learning_rate})")
        _require(power > 0, "power", power, "positive")
        floor = lr_end / learning_rate
        return lambda progress: floor + (1 - floor) * (1 - progress) ** power
    if name in ("constant", "constant_w_warmup"):
        return lambda progress: 1.0
    cycles = _DEFAULT_CYCLES[name] if num_cycles is None else num_cycles
    _require(cycles > 0, "num_cycles", cycles, "positive")
    if name == "cosine":
        return lambda progress: (1 + math.cos(2 * math.pi * cycles * progress)) / 2

    def cosine_with_restarts(progress: float) -> float:
        if progress >= 1:
            return 0.0
        progress_in_cycle = (cycles * progress) % 1
        return (1 + math.cos(math.pi * progress_in_cycle)) / 2

    return cosine_with_restarts


def make_schedule(
    name: str,
    *,
    learning_rate: float,
    total_steps: int,
    warmup_steps: float,
    decay_ratio: float,
    num_cycles: float | None,
    lr_end: float,
    power: float,
) -> paddle.optimizer.lr.LambdaDecay:
    """The rate after s updates is `learning_rate` times a factor; W is `warmup_steps` and T is `total_steps`.

    While s < W the factor is s / max(1, W); `constant` alone has no warm-up. Then it follows the progress
    p = (s - W) / (T - W), and from T on it keeps its last value:

        linear             1 - (1 - decay_ratio) p
        cosine             (1 + cos(2 pi c p)) / 2,        c = num_cycles, or 0.5
        cosine_w_restarts  (1 + cos(pi (c p mod 1))) / 2,  c = num_cycles, or 1; 0 at p = 1
        polynomial         e + (1 - e) (1 - p) ** power,   e = lr_end / learning_rate
    """
    name = schedule_name(name)
    _require(learning_rate >= 0, "learning_rate", learning_rate, "0 or more")
    _require(warmup_steps >= 0, "warmup_steps", warmup_steps, "0 or more")
    decay = _decay(name, learning_rate, decay_ratio, num_cycles, lr_end, power)
    if name == "constant" and warmup_steps:
        notice("The constant schedule has no warm-up. For one, set lr_scheduler to constant_w_warmup.")
    warmup = 0 if name == "constant" else warmup_steps

    def factor(step: int) -> float:
        if step < warmup:
            return step / max(1, warmup)
        if step >= total_steps:
            return decay(1.0)
        return decay((step - warmup) / (total_steps - warmup))

    return paddle.optimizer.lr.LambdaDecay(float(learning_rate), factor)
