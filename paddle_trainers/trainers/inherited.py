"""What becomes of each key of PaddleNLP's TrainingArguments. docs/configuration.md has the same table."""

from dataclasses import fields
from typing import Any

from paddle_trainers.config.inherited import PADDLENLP_ONLY, REFUSED, model_parallel_mode
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle


def on_cpu() -> bool:
    return paddle.get_device() == "cpu"


def check_inherited(args: Any) -> None:
    """Refuses by name what would not be honoured."""
    from paddlenlp.trainer import TrainingArguments

    mode = model_parallel_mode(args)
    if mode and on_cpu():
        raise UserError(f"{mode} needs GPUs, and this run is on a CPU. Remove it; sharding=stage1 works on a CPU.")
    defaults = {field.name: field.default for field in fields(TrainingArguments)}
    for name in REFUSED if mode else REFUSED + PADDLENLP_ONLY:
        value = getattr(args, name)
        is_off = value <= 1 if name.endswith("_degree") else value == defaults[name] or (not value and value != 0)
        if not is_off:
            scope = (
                "" if name in REFUSED else " without tensor parallelism, pipeline parallelism or sharding stage 2 or 3"
            )
            raise UserError(f"{name}={value!r} is not supported{scope}. Remove it.")


def fall_back_on_cpu(args: Any, also: tuple[str, ...] = ()) -> None:
    """Turns off what a CPU cannot do and the result does not depend on, and says so in one notice with `also`."""
    names = [name for name in ("bf16", "fp16", "use_flash_attention") if on_cpu() and getattr(args, name, False)]
    for name in names:
        setattr(args, name, False)
    changes = [*([f"{' and '.join(names)} (this is a CPU, so it trains in float32)"] if names else []), *also]
    if changes:
        notice(f"Running without {', and without '.join(changes)}.")
