"""What a trainer checks and says before it runs anything."""

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.callbacks.reporters import check_reporters
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.runners.choice import ExecutionPath
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.trainers.inherited import check_inherited, fall_back_on_cpu, on_cpu


def adapt_arguments(args: TrainingArguments, model: paddle.nn.Layer) -> None:
    """Refuses or changes what this machine would not honour. `args` may be stock ones, which nothing has checked."""
    check_inherited(args)
    check_reporters(args.report_to)
    fall_back_on_cpu(args)
    if on_cpu() and any(parameter.dtype in (paddle.float16, paddle.bfloat16) for parameter in model.parameters()):
        raise UserError('The model is in half precision, which a CPU cannot run. Load it with dtype="float32".')
    if args.greater_is_better and args.metric_for_best_model.endswith("ppl"):
        notice("A lower perplexity is taken as better, whatever greater_is_better says.")
        args.greater_is_better = False
    args.unified_checkpoint = args.unified_checkpoint and bool(model_parallel_mode(args))


def adapt_to_stock_path(args: TrainingArguments) -> None:
    if args.bf16 and on_cpu():
        notice("bf16 needs the fast path on a CPU, so this run is in float32.")
        args.bf16 = False


def describe_path(path: ExecutionPath, options: ForwardOptions, threads: int) -> str:
    place = f"{threads} CPU thread(s)" if paddle.get_device() == "cpu" else paddle.get_device()
    if not path.fast:
        return f"Running the stock path on {place}: {path.stock_reason}."
    fused = kernels_for(options.dtype or "float32").fused
    split = f" Each sequence is split over {options.sequence_group.size} ranks." if options.sequence_group else ""
    return f"Running the fast path on {place}, with {len(fused)} fused operations.{split}"
