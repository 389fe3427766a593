"""The model that a run's settings describe."""

from paddle_trainers.checkpoint.loading import load_model
from paddle_trainers.checkpoint.model_folders import base_model_of
from paddle_trainers.checkpoint.split_model import load_part
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.data.batching.loaders import reseed
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.jobs.adapters import with_adapters
from paddle_trainers.jobs.inputs import model_name
from paddle_trainers.jobs.lora import with_lora
from paddle_trainers.jobs.tokens import AddedTokens
from paddle_trainers.models.hub import model_folder
from paddle_trainers.trainers.arguments import FinetuneArguments


def build_model(args: FinetuneArguments, tokens: AddedTokens | None = None) -> paddle.nn.Layer:
    """A language model, with the LoRA weights or the adapters that are to be trained."""
    mode = model_parallel_mode(args)
    if mode:
        if args.lora or args.adapter_config() or base_model_of(model_folder(model_name(args), weights=False)):
            raise UserError(f"An adapter or LoRA does not run with {mode}. Use data parallelism or sharding=stage1.")
        if args.tensor_parallel_degree > 1 or args.pipeline_parallel_degree > 1:
            reseed(args.seed)
            return load_part(args, _precision(args))
    model = load_starting_model(args, use_flash_attention=args.use_flash_attention)
    return with_adapters(with_lora(model, args, tokens), args)


def load_starting_model(args: FinetuneArguments, **overrides: bool) -> paddle.nn.Layer:
    if args.lora and not args.continue_training:
        raise UserError("LoRA would train on random weights that are never saved. Set continue_training to true.")
    reseed(args.seed)
    return load_model(
        model_name(args), dtype=_precision(args), pretrained=args.continue_training, revision=args.revision, **overrides
    )


def _precision(args: FinetuneArguments) -> str:
    """The weights' type: half only where PaddleNLP would cast them anyway."""
    if args.fp16_opt_level == "O2" and args.bf16 and paddle.get_device() != "cpu":
        return "bfloat16"
    if args.fp16_opt_level == "O2" and args.fp16:
        return "float16"
    return "float32"
