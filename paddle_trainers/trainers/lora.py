"""Puts the LoRA that a run's settings describe on its model."""

from paddle_trainers.adapters.layer_names import by_pattern, modules_named, torch_paths
from paddle_trainers.adapters.lora import is_base_weight, lora_config_of, lora_layers, lora_targets, start_lora
from paddle_trainers.adapters.token_rows import frozen_tables, token_rows_of
from paddle_trainers.adapters.vocabulary import grow
from paddle_trainers.checkpoint.adapters.lora_files import load_lora
from paddle_trainers.config.adapter_types import LoraConfig
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle
from paddle_trainers.models.hub import model_folder
from paddle_trainers.trainers.arguments import FinetuneArguments
from paddle_trainers.trainers.tokens import AddedTokens

# Our keys, and their names in PaddleNLP's LoRAConfig.
_THEIRS = {"lora_rank": "r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "rslora": "rslora"}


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


def has_lora(model: paddle.nn.Layer) -> bool:
    """Ours or PaddleNLP's."""
    return any(name.endswith("lora_A") for name, _ in model.named_parameters())


def check_own_lora(model: paddle.nn.Layer, args: FinetuneArguments) -> None:
    """For a model that came to its trainer with LoRA. The keys that are set must be true of that."""
    config = lora_config_of(model)
    if hasattr(model, "lora_config"):  # PaddleNLP's wrapper
        holds = {name: getattr(args, name) == getattr(model.lora_config, own, None) for name, own in _THEIRS.items()}
    elif config is not None:
        holds = {name: getattr(args, name) == value for name, value in _values_of(config).items()}
        holds |= _layer_keys_hold(model, args)
    else:
        return
    for name, is_true in holds.items():
        if args.is_set(name) and not is_true:
            raise UserError(
                f"{name}={getattr(args, name)!r}, and the model already has a LoRA that differs in this. Remove "
                f"{name}, or pass a model without LoRA, and the trainer adds it as finetune(...) would."
            )


def _layer_keys_hold(model: paddle.nn.Layer, args: FinetuneArguments) -> dict[str, bool]:
    layers = lora_layers(model)
    names = torch_paths(model, layers)
    ranks = by_pattern("rank_pattern", args.rank_pattern, names)
    alphas = by_pattern("alpha_pattern", args.alpha_pattern, names)
    saved = [weight for layer in modules_named(model, args.modules_to_save or ()) for weight in layer.parameters()]
    trained_ids = {index for rows in token_rows_of(model).values() for index in rows.ids}
    whole = [weight for name, weight in model.named_parameters() if is_base_weight(name) and not weight.stop_gradient]
    try:
        targets = set(lora_targets(model, LoraConfig(target_modules=tuple(args.lora_target_modules or ())), whole))
    except UserError:  # one of them names no layer
        targets = set()
    return {
        "lora_target_modules": targets == layers.keys(),
        "rank_pattern": all(layers[path].own.rank == rank for path, rank in ranks.items()),
        "alpha_pattern": all(layers[path].own.effective_alpha == alpha for path, alpha in alphas.items()),
        "modules_to_save": not any(weight.stop_gradient for weight in saved),
        "trainable_token_indices": trained_ids >= set(args.trainable_token_indices or ()) or not frozen_tables(model),
    }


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


def _values_of(config: LoraConfig) -> dict[str, object]:
    return {
        "lora_rank": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": config.dropout,
        "rslora": config.rslora,
        "lora_plus_scale": config.plus_scale,
        "use_dora": config.use_dora,
    }


def _check_against_loaded_lora(config: LoraConfig, args: FinetuneArguments) -> None:
    """An adapter that is loaded has its own shape."""
    by_layer = ("lora_target_modules", "rank_pattern", "alpha_pattern", "modules_to_save", "trainable_token_indices")
    for name, value in (_values_of(config) | dict.fromkeys(by_layer)).items():
        if args.is_set(name) and getattr(args, name) != value:
            raise UserError(
                f"{name}={getattr(args, name)!r} differs from the loaded adapter, which decides it. Remove {name}."
            )
