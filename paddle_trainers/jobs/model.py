"""The model that a run's settings describe."""

from typing import Any

from paddle_trainers.checkpoint.loading import choose_quantization, load_model
from paddle_trainers.checkpoint.model_folders import find_model, recorded_quantization
from paddle_trainers.checkpoint.split_model import load_part
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.config.quantization import UNQUANTIZED, Quantization
from paddle_trainers.data.batching.loaders import reseed
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.jobs.adapters import with_adapters
from paddle_trainers.jobs.inputs import model_name
from paddle_trainers.models.hub import model_folder
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.inherited import on_cpu
from paddle_trainers.trainers.lora import with_lora
from paddle_trainers.trainers.tokens import AddedTokens


def build_model(args: FinetuneArguments, tokens: AddedTokens | None = None) -> paddle.nn.Layer:
    """A language model, with the LoRA weights or the adapters that are to be trained."""
    if model_parallel_mode(args):
        run_quantization(args)
        check_adapter_use(args)
        if args.tensor_parallel_degree > 1 or args.pipeline_parallel_degree > 1:
            reseed(args.seed)
            return load_part(args, weight_dtype(args))
    model = load_starting_model(args, use_flash_attention=bool(args.use_flash_attention))
    return with_adapters(with_lora(model, args, tokens), args)


def load_starting_model(args: FinetuneArguments, **overrides: Any) -> paddle.nn.Layer:  # noqa: ANN401 (of a config)
    check_adapter_use(args)
    quantization = run_quantization(args)
    reseed(args.seed)
    return load_model(
        model_name(args),
        dtype=weight_dtype(args),
        pretrained=args.continue_training,
        revision=args.revision,
        frozen=is_base_frozen(args),
        quantization=UNQUANTIZED if args.wants_unquantized else quantization,
        **overrides,
    )


def check_adapter_use(args: FinetuneArguments) -> None:
    mode = model_parallel_mode(args)
    if mode and _has_adapters(args):
        raise UserError(f"An adapter or LoRA does not run with {mode}. Use data parallelism or sharding=stage2.")
    if args.lora and not (args.continue_training or args.benchmark):
        raise UserError("LoRA would train on random weights that are never saved. Set continue_training to true.")


def _has_adapters(args: FinetuneArguments) -> bool:
    """Whether the run's model has LoRA or named adapters, new or loaded."""
    _, base_name = find_model(model_name(args))
    return bool(args.lora or args.lora_path or args.adapter_config() or base_name)


def is_base_frozen(args: FinetuneArguments) -> bool:
    """Whether the base model is loaded with `frozen=True`. A random one is otherwise drawn as its class says."""
    if not args.continue_training:
        return args.lora
    is_only_evaluated = not args.do_train and not model_parallel_mode(args)
    return is_only_evaluated or _has_adapters(args)


def run_quantization(args: FinetuneArguments) -> Quantization | None:
    """What the settings ask for, or else what the folders that the run starts from were trained or stored with."""
    if args.wants_unquantized:
        return None
    folder, base_name = find_model(model_name(args))
    wanted = args.quantization()
    if base_name is not None:
        wanted = wanted or recorded_quantization(folder)
        folder, _ = find_model(base_name)
    if args.lora_path:
        wanted = wanted or recorded_quantization(model_folder(args.lora_path))
    quantization = choose_quantization(folder, wanted)
    mode = model_parallel_mode(args)
    if quantization and mode:
        raise UserError(f"A quantized model does not run with {mode}. Use data parallelism or sharding=stage2.")
    if quantization and args.do_train and not _has_adapters(args):
        raise UserError("Quantized weights cannot be trained. Set lora to true, or use an unquantized model.")
    return quantization


def weight_dtype(args: FinetuneArguments) -> str:
    """The weights' type: half only where PaddleNLP would cast them anyway."""
    if on_cpu():
        return "float32"
    if args.fp16_opt_level == "O2" and args.bf16:
        return "bfloat16"
    if args.fp16_opt_level == "O2" and args.fp16:
        return "float16"
    return "float32"
