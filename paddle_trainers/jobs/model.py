"""The model that a run's settings describe."""

from typing import Any

from paddle_trainers.adapters.lora import add_lora, lora_layers
from paddle_trainers.checkpoint.adapters.lora_files import load_lora
from paddle_trainers.checkpoint.loading import base_model_of, load_model
from paddle_trainers.checkpoint.split_model import load_part
from paddle_trainers.config.inherited import model_parallel_mode
from paddle_trainers.config.trainer import JobSettings
from paddle_trainers.data.batching.loaders import reseed
from paddle_trainers.errors import UserError
from paddle_trainers.jobs.adapters import with_adapters
from paddle_trainers.models.hub import model_folder


def precision(args: Any) -> str:
    """The weights' type: half only where PaddleNLP would cast them anyway."""
    return (
        "float32" if args.fp16_opt_level != "O2" else "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"
    )


def _check_lora_settings(model: Any, args: Any) -> None:
    """An adapter that is loaded has its own shape."""
    spec = next(iter(lora_layers(model).values())).spec
    held = {"lora_rank": spec.rank, "lora_alpha": spec.alpha, "lora_dropout": spec.dropout, "rslora": spec.rslora}
    for name, value in {**held, "lora_plus_scale": spec.plus_scale, "lora_target_modules": None}.items():
        if getattr(args, name) not in (value, getattr(JobSettings, name)):
            raise UserError(
                f"{name}={getattr(args, name)!r} differs from the loaded adapter, which decides it. Remove {name}."
            )


def with_lora(model: Any, args: Any) -> Any:
    if args.lora_path:
        load_lora(model, model_folder(args.lora_path))
    if lora_layers(model):
        _check_lora_settings(model, args)
    elif args.lora:
        options = {"dropout": args.lora_dropout, "rslora": args.rslora, "plus_scale": args.lora_plus_scale}
        add_lora(
            model, args.lora_rank, args.lora_alpha, target_modules=args.lora_target_modules, seed=args.seed, **options
        )
    return model


def build_model(args: Any) -> Any:
    reseed(args.seed)
    if args.lora and not args.continue_training:
        raise UserError("LoRA would train on random weights that are never saved. Set continue_training to true.")
    if mode := model_parallel_mode(args):
        if args.lora or args.adapter_config() or base_model_of(model_folder(args.model_name_or_path, weights=False)):
            raise UserError(f"An adapter or LoRA does not run with {mode}. Use data parallelism or sharding=stage1.")
        if max(args.tensor_parallel_degree, args.pipeline_parallel_degree) > 1:
            return load_part(args, precision(args))
    options = {"dtype": precision(args), "use_flash_attention": args.use_flash_attention}
    model = load_model(args.model_name_or_path, pretrained=args.continue_training, **options)
    return with_adapters(with_lora(model, args), args)
