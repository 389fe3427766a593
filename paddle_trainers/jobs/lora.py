"""Puts the LoRA that a run's settings describe on its model."""

from paddle_trainers.adapters.lora import lora_config_of, start_lora
from paddle_trainers.adapters.vocabulary import grow
from paddle_trainers.checkpoint.adapters.lora_files import load_lora
from paddle_trainers.config.adapter_types import LoraConfig
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.jobs.tokens import AddedTokens
from paddle_trainers.models.hub import model_folder
from paddle_trainers.trainers.arguments import FinetuneArguments


def with_lora(model: paddle.nn.Layer, args: FinetuneArguments, tokens: AddedTokens | None = None) -> paddle.nn.Layer:
    """Also gives the model the rows of the run's new `tokens`, with LoRA or without."""
    tokens = tokens or AddedTokens()
    if args.lora_path:
        load_lora(model, model_folder(args.lora_path))
    loaded = lora_config_of(model)
    if loaded:
        _check_against_loaded_lora(loaded, args)
    elif args.lora:
        token_ids = [*(args.trainable_token_indices or ()), *tokens.added]
        start_lora(model, wanted_lora(args), args.seed, args.modules_to_save or (), token_ids, tokens.new)
    elif tokens.new:
        grow(model, max(tokens.new) + 1, tokens.new)
    return model


def wanted_lora(args: FinetuneArguments) -> LoraConfig:
    return LoraConfig(
        rank=args.lora_rank,
        alpha=args.lora_alpha,
        dropout=args.lora_dropout,
        rslora=args.rslora,
        plus_scale=args.lora_plus_scale,
        target_modules=tuple(args.lora_target_modules or ()),
        use_dora=args.use_dora,
        rank_pattern=args.rank_pattern,
        alpha_pattern=args.alpha_pattern,
    )


def _check_against_loaded_lora(config: LoraConfig, args: FinetuneArguments) -> None:
    """An adapter that is loaded has its own shape."""
    loaded = {
        "lora_rank": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": config.dropout,
        "rslora": config.rslora,
        "lora_plus_scale": config.plus_scale,
        "use_dora": config.use_dora,
        "lora_target_modules": None,
        "rank_pattern": None,
        "alpha_pattern": None,
        "modules_to_save": None,
        "trainable_token_indices": None,
    }
    for name, value in loaded.items():
        if args.is_set(name) and getattr(args, name) != value:
            raise UserError(
                f"{name}={getattr(args, name)!r} differs from the loaded adapter, which decides it. Remove {name}."
            )
