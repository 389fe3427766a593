"""Applies config/inherited.py to any TrainingArguments: refuses what is not honoured, and adapts to a CPU."""

from collections.abc import Sequence
from dataclasses import fields
from inspect import signature

from paddle_trainers.framework import paddle

# isort: split
from paddle.distributed.fleet.recompute.recompute import switch_rng_state_tracker
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.inherited import (
    FLEET_TUNING,
    PADDLENLP_ONLY,
    REFUSED,
    model_parallel_mode,
    sharding_options,
)
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError

_DEFAULTS = {field.name: field.default for field in fields(TrainingArguments)}


def on_cpu() -> bool:
    return paddle.get_device() == "cpu"


def has_flash_attention() -> bool:
    """Its kernels, like those for bf16, begin with compute capability 8."""
    return paddle.get_device().startswith("gpu") and paddle.device.cuda.get_device_capability()[0] >= 8


def check_inherited(args: TrainingArguments) -> None:
    """Refuses by name what would not be honoured."""
    mode = model_parallel_mode(args)
    if mode and on_cpu():
        raise UserError(f"{mode} needs GPUs, and this run is on a CPU. Remove it; sharding=stage2 works on a CPU.")
    for name, reason in REFUSED.items():
        _refuse(args, [name], f": {reason}")
    if not mode:
        scope = " without tensor parallelism, pipeline parallelism or sharding stage 2 or 3"
        _refuse(args, PADDLENLP_ONLY, scope)
        if getattr(args, "paddlenlp_checkpoints", False):
            raise UserError(f"paddlenlp_checkpoints is not supported{scope}. Remove it.")
    _check_combinations(args)


def _check_combinations(args: TrainingArguments) -> None:
    """Those that Paddle's fleet would ignore, or meet with an assertion once the model has loaded."""
    sharding = sharding_options(args)
    if args.tensor_parallel_degree <= 1:
        _refuse(args, ["sequence_parallel", "fuse_sequence_parallel_allreduce"], " without tensor parallelism")
    elif "stage3" in sharding:
        raise UserError("sharding=stage3 does not run with tensor parallelism. Remove one, or use sharding=stage1.")
    # Stage 2 would take fp16 alone, leave the loss scale on its first gradient, and lose the weight decay.
    if "offload" in sharding and "stage3" not in sharding:
        raise UserError('Only stage 3 can offload. Remove offload from sharding, or set it to "stage3 offload".')
    if args.tensor_parallel_degree <= 1 and args.pipeline_parallel_degree <= 1:
        _refuse(args, ["refined_recompute"], " without tensor or pipeline parallelism")
    if "numpy_state" in signature(switch_rng_state_tracker).parameters:  # which PaddleNLP does not pass
        _refuse(args, ["refined_recompute"], f" on Paddle {paddle.__version__}")


def _refuse(args: TrainingArguments, names: Sequence[str], scope: str) -> None:
    for name in names:
        if not _is_off(args, name):
            raise UserError(f"{name}={getattr(args, name)!r} is not supported{scope}. Remove it.")


def _is_off(args: TrainingArguments, name: str) -> bool:
    value = getattr(args, name)
    if name.endswith("_degree"):
        return value <= 1
    is_empty = not value and value != 0  # PaddleNLP turns some empty texts into empty collections
    return is_empty or value == _DEFAULTS[name]


def mention_label_smoothing(args: TrainingArguments) -> None:
    """PaddleNLP's Llama example puts 0.1 on its arguments by default, and its own trainer never reads that."""
    smoothing = getattr(args, "label_smoothing", 0)
    if smoothing and not isinstance(args, FinetuneSettings):
        notice(
            f"label_smoothing={smoothing} is applied to the loss, and PaddleNLP's own LlamaTrainer ignores it. For "
            "that trainer's results, set it to 0. To keep it without this notice, pass FinetuneArguments."
        )


def fall_back_on_cpu(args: TrainingArguments, also: Sequence[str] = ()) -> None:
    """Turns off what a CPU cannot do and the result does not depend on, and says so in one notice with `also`."""
    changes = list(also)
    if isinstance(args, FinetuneSettings):  # Stock arguments have already passed their keys on to the fleet.
        changes += _turn_off_fleet_tuning(args) + _turn_off_best_model(args)
    names = [name for name in ("fp16", "use_flash_attention") if getattr(args, name, False)]
    if names and on_cpu():
        for name in names:
            setattr(args, name, False)
        changes.insert(0, f"{' and '.join(names)} (this is a CPU)")
    if changes:
        notice(f"Running without {', and without '.join(changes)}.")


def _turn_off_fleet_tuning(args: TrainingArguments) -> list[str]:
    names = [name for name in FLEET_TUNING if not _is_off(args, name)]
    if not names or (model_parallel_mode(args) and not on_cpu()):
        return []
    for name in names:
        setattr(args, name, _DEFAULTS[name])
    kept = ", and a checkpoint keeps the optimizer's state" if "ignore_save_lr_and_optim" in names else ""
    return [f"{' and '.join(names)} (Paddle's fleet does not run this model{kept})"]


def _turn_off_best_model(args: TrainingArguments) -> list[str]:
    """PaddleNLP's configs leave it on in runs that neither evaluate nor save."""
    is_idle = args.evaluation_strategy == args.save_strategy == "no"
    if not (args.load_best_model_at_end and is_idle) or args.benchmark or args.early_stopping_patience:
        return []
    args.load_best_model_at_end = False
    return ["load_best_model_at_end (training neither evaluates nor saves)"]
