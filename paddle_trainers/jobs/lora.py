"""Puts the LoRA that a run's settings describe on its model."""

from paddle_trainers.adapters.lora import add_lora, lora_config_of
from paddle_trainers.checkpoint.adapters.lora_files import load_lora
from paddle_trainers.config.adapter_types import LoraConfig
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.hub import model_folder
from paddle_trainers.trainers.arguments import FinetuneArguments


def with_lora(model: paddle.nn.Layer, args: FinetuneArguments) -> paddle.nn.Layer:
    if args.lora_path:
        load_lora(model, model_folder(args.lora_path))
    loaded = lora_config_of(model)
    if loaded:
        _check_against_loaded_lora(loaded, args)
    elif args.lora:
        add_lora(
            model,
            args.lora_rank,
            args.lora_alpha,
            dropout=args.lora_dropout,
            rslora=args.rslora,
            plus_scale=args.lora_plus_scale,
            target_modules=args.lora_target_modules,
            seed=args.seed,
        )
    return model


def _check_against_loaded_lora(config: LoraConfig, args: FinetuneArguments) -> None:
    """An adapter that is loaded has its own shape."""
    loaded = {
        "lora_rank": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": config.dropout,
        "rslora": config.rslora,
        "lora_plus_scale": config.plus_scale,
        "lora_target_modules": None,
    }
    for name, value in loaded.items():
        if args.is_set(name) and getattr(args, name) != value:
            raise UserError(
                f"{name}={getattr(args, name)!r} differs from the loaded adapter, which decides it. Remove {name}."
            )
