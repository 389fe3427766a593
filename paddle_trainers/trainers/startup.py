"""What a trainer checks and says before it runs anything."""

import os
from pathlib import Path

from paddle_trainers.framework import paddle

# isort: split
from paddlenlp.trainer import TrainingArguments

from paddle_trainers.adapters.lora import lora_layers
from paddle_trainers.adapters.modules import adapters_of
from paddle_trainers.bench.records.schema import SCRATCH_VARIABLE
from paddle_trainers.callbacks.reporters import prepare_reporters
from paddle_trainers.checkpoint import manifest
from paddle_trainers.config.finetune import FinetuneSettings
from paddle_trainers.config.inherited import has_paddlenlp_checkpoints, model_parallel_mode, sharding_options
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.kernels.dispatch import kernels_for
from paddle_trainers.models.frozen.layers import quantization_of
from paddle_trainers.runners.choice import ExecutionPath
from paddle_trainers.runners.options import ForwardOptions
from paddle_trainers.trainers.inherited import check_inherited, fall_back_on_cpu, on_cpu


def adapt_arguments(args: TrainingArguments, model: paddle.nn.Layer) -> None:
    """Refuses or changes what this machine would not honour. `args` may be stock ones, which nothing has checked."""
    check_inherited(args)
    use_scratch_folder(args)
    prepare_reporters(args)
    fall_back_on_cpu(args)
    if on_cpu():
        _check_half_weights(model)
    if args.greater_is_better and args.metric_for_best_model.endswith("ppl"):
        notice("A lower perplexity is taken as better, whatever greater_is_better says.")
        args.greater_is_better = False
    if args.pipeline_parallel_degree > 1:  # it takes batches of one size, and stock arguments may have another
        args.per_device_eval_batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps
    resumed = _paddlenlp_checkpoint(args)
    if resumed is not None:
        args.paddlenlp_checkpoints = True
        args.unified_checkpoint = args.unified_checkpoint or manifest.is_unified(resumed)
    args.unified_checkpoint = args.unified_checkpoint and has_paddlenlp_checkpoints(args)


def use_scratch_folder(args: TrainingArguments) -> None:
    """The gate names one for a run that it only measures, and removes it afterwards."""
    scratch = os.environ.get(SCRATCH_VARIABLE)
    if scratch:
        args.output_dir = scratch
        args.logging_dir = os.path.join(scratch, "runs")
        if isinstance(args, FinetuneSettings):
            args.upload_to = None


def _paddlenlp_checkpoint(args: TrainingArguments) -> Path | None:
    """The newest, of a run whose checkpoints PaddleNLP has written so far. Such a run goes on in those files."""
    if not model_parallel_mode(args) and "stage2" not in sharding_options(args):
        return None
    if isinstance(args.resume_from_checkpoint, str):
        folders = [Path(args.resume_from_checkpoint)]
    else:
        output_dir = Path(args.output_dir)
        steps = [] if args.overwrite_output_dir else manifest.checkpoint_steps(output_dir)
        folders = [manifest.checkpoint_folder(output_dir, step) for step in reversed(steps)]
    return next(filter(manifest.is_from_split_run, folders), None)


def adapt_to_stock_path(args: TrainingArguments) -> None:
    if args.bf16 and on_cpu():
        notice("bf16 needs the fast path on a CPU, so this run is in float32.")
        args.bf16 = False


def _check_half_weights(model: paddle.nn.Layer) -> None:
    """On a CPU, half precision is only a way to store the frozen matrices of a float32 model."""
    half = [parameter for parameter in model.parameters() if parameter.dtype in (paddle.float16, paddle.bfloat16)]
    if any(parameter.dtype == paddle.float16 or parameter.ndim == 1 for parameter in half):
        raise UserError('The model is in half precision, which a CPU cannot run. Load it with dtype="float32".')
    if not all(parameter.stop_gradient for parameter in half):
        raise UserError("A CPU cannot train a weight that is stored in bfloat16. Load the model without frozen=True.")


def check_quantized_model(model: paddle.nn.Layer) -> None:
    """Without LoRA or adapters a run would save the whole model, and quantized weights are never saved."""
    if quantization_of(model) and not lora_layers(model) and adapters_of(model) is None:
        raise UserError("A quantized model trains only with LoRA or an adapter. Call add_lora(model) first.")


def describe_path(path: ExecutionPath, options: ForwardOptions, threads: int) -> str:
    place = f"{threads} CPU thread(s)" if paddle.get_device() == "cpu" else paddle.get_device()
    if not path.fast:
        return f"Running the stock path on {place}: {path.stock_reason}."
    fused = kernels_for(options.dtype or "float32").fused
    split = f" Each sequence is split over {options.sequence_group.size} ranks." if options.sequence_group else ""
    return f"Running the fast path on {place}, with {len(fused)} fused operations.{split}"
