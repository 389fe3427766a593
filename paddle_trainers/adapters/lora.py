"""Puts LoRA on a model, with whatever is trained beside it: whole layers, and the rows of single tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from paddle_trainers.adapters.layer_names import by_pattern, modules_named, targeted, torch_paths
from paddle_trainers.adapters.lora_layers import LORA_WEIGHTS, LoraEmbedding, LoraLayer, LoraLinear
from paddle_trainers.adapters.sites import backbone_of
from paddle_trainers.adapters.stand_in import StandIn, replace_layer, replace_parameter
from paddle_trainers.adapters.token_rows import TokenRows, token_rows_of, train_rows
from paddle_trainers.adapters.vocabulary import HEAD, add_special_tokens, as_head, grow, require_tables, tables_of
from paddle_trainers.config.adapter_types import LoraConfig
from paddle_trainers.errors import UserError
from paddle_trainers.framework import nn, paddle
from paddle_trainers.kernels.projection import Projection, ProjectionLayer
from paddle_trainers.models.patches import patch_layer_norms
from paddle_trainers.models.tensors import to_array, unique_weights

if TYPE_CHECKING:
    from paddlenlp.transformers.tokenizer_utils_fast import PretrainedTokenizerFast

T = TypeVar("T")


def lora_layers(model: nn.Layer) -> dict[str, LoraLayer]:
    return {path: layer for path, layer in model.named_sublayers() if isinstance(layer, LoraLayer)}


def lora_config_of(model: nn.Layer) -> LoraConfig | None:
    """Of the LoRA that runs in the model, if any. Its `alpha` is a number, and it names each layer by its path."""
    layers = lora_layers(model)
    if not layers:
        return None
    config = next(iter(layers.values())).config
    alpha = config.effective_alpha
    own = {re.escape(path): layer.own for path, layer in layers.items()}
    return replace(
        config,
        alpha=alpha,
        target_modules=tuple(layers),
        rank_pattern={path: each.rank for path, each in own.items() if each.rank != config.rank},
        alpha_pattern={path: each.effective_alpha for path, each in own.items() if each.effective_alpha != alpha},
    )


def adapter_weights(model: nn.Layer) -> dict[str, paddle.Tensor]:
    """What the base model's files lack: the trained weights, and frozen ones that were changed."""
    weights = unique_weights(model).items()
    return {name: tensor for name, tensor in weights if not tensor.stop_gradient or hasattr(tensor, "is_changed")}


def whole_weights(model: nn.Layer) -> dict[str, paddle.Tensor]:
    """Those of `adapter_weights` that take the place of a weight of the base model."""
    return {name: tensor for name, tensor in adapter_weights(model).items() if is_base_weight(name)}


def is_base_weight(name: str) -> bool:
    return not name.startswith("heads.") and name.rpartition(".")[2] not in (*LORA_WEIGHTS, "token_rows")


def _is_linear(layer: nn.Layer) -> bool:
    if isinstance(layer, TokenRows | LoraEmbedding):
        return False
    return type(layer) is nn.Linear or isinstance(layer, ProjectionLayer)


def possible_targets(model: nn.Layer) -> dict[str, nn.Layer]:
    """The layers that can take LoRA, by path."""
    tables = tables_of(model)
    return {path: layer for path, layer in model.named_sublayers() if path in tables or _is_linear(layer)}


def lora_targets(model: nn.Layer, config: LoraConfig, whole: Sequence[paddle.Tensor] = ()) -> dict[str, LoraConfig]:
    """The config with each target's own rank and alpha, by path, but for layers whose weights are in `whole`."""
    tables = tables_of(model)
    layers = possible_targets(model)
    chosen = targeted(model, [path for path in layers if path not in tables], list(tables), config.target_modules)
    whole_ids = set(map(id, whole))
    paths = [path for path in layers if path in chosen and whole_ids.isdisjoint(map(id, layers[path].parameters()))]
    if not paths:
        raise UserError("No layer is left for LoRA: a layer in modules_to_save gets none. Name another target.")

    torch_names = torch_paths(model, paths)
    ranks = by_pattern("rank_pattern", config.rank_pattern, torch_names)
    alphas = by_pattern("alpha_pattern", config.alpha_pattern, torch_names)
    return {
        path: replace(config, rank=ranks.get(path, config.rank), alpha=alphas.get(path, config.effective_alpha))
        for path in paths
    }


def new_lora_layers(
    model: nn.Layer, config: LoraConfig, random: np.random.RandomState, whole: Sequence[paddle.Tensor] = ()
) -> dict[str, LoraLayer]:
    """A layer for each of `lora_targets`. The model is not changed."""
    tables = tables_of(model)
    layers = possible_targets(model)
    new_layers: dict[str, LoraLayer] = {}
    for path, own in lora_targets(model, config, whole).items():
        layer_class = LoraEmbedding if path in tables and path != HEAD else LoraLinear
        new_layers[path] = layer_class(layers[path], config, own, random)
    return new_layers


def freeze_all_but_heads(model: nn.Layer) -> None:
    """A task's own heads are new, and stay trained."""
    for path, parameter in model.named_parameters():
        parameter.stop_gradient = not path.startswith("heads.")


def check_takes_lora(model: nn.Layer) -> None:
    if any(isinstance(layer, StandIn) for layer in model.sublayers()):
        raise UserError("The model already has LoRA weights. Train those, or export it merged and start from that.")
    if hasattr(backbone_of(model), "adapters"):
        raise UserError("The model has named adapters. Use adapter=lora, or add_adapter(model, name, 'lora').")


def _remove_provisional_lora(model: nn.Layer) -> None:
    """That which a trainer added for the key `lora`, while it is untrained. The program's own takes its place."""
    if not getattr(model, "has_provisional_lora", False):
        return
    if any(to_array(layer.lora_A).any() and to_array(layer.lora_B).any() for layer in lora_layers(model).values()):
        return
    for path, layer in list(model.named_sublayers()):
        if isinstance(layer, StandIn):
            replace_layer(model, path, layer.base)
    model.has_provisional_lora = False


def widen(model: nn.Layer, names: Sequence[str]) -> None:
    """Readies these weights for new values. A frozen one may be stored in fewer bits than the model computes in."""
    weights = dict(model.named_parameters())
    for name in names:
        dtype = Projection(weights[name]).dtype
        if dtype != weights[name].dtype:
            replace_parameter(model, weights[name], to_array(weights[name]), dtype)


def attach_lora(model: nn.Layer, config: LoraConfig, seed: int = 0, trained_whole: Sequence[str] = ()) -> None:
    """Freezes the model but for the weights named in `trained_whole`, and puts LoRA layers on the targets."""
    check_takes_lora(model)
    widen(model, trained_whole)
    weights = dict(model.named_parameters())
    whole = [weights[name] for name in trained_whole]
    new_layers = new_lora_layers(model, config, np.random.RandomState(seed), whole)
    freeze_all_but_heads(model)
    for parameter in whole:
        parameter.stop_gradient = False
    patch_layer_norms(model)
    for path, layer in new_layers.items():
        replace_layer(model, path, layer)


def start_lora(
    model: nn.Layer,
    config: LoraConfig,
    seed: int,
    modules_to_save: Sequence[str],
    token_ids: Sequence[int],
    new_token_ids: Sequence[int],
) -> None:
    """`token_ids` are the tokens whose rows are trained. The tables get rows for those that are `new_token_ids`."""
    check_takes_lora(model)
    if token_ids:
        require_tables(model, "trainable_token_indices")
    saved = {id(parameter) for layer in modules_named(model, modules_to_save) for parameter in layer.parameters()}
    trained_whole = [name for name, parameter in model.named_parameters() if id(parameter) in saved]
    if new_token_ids:
        grow(model, max(new_token_ids) + 1, new_token_ids)
    attach_lora(model, config, seed, trained_whole)
    if token_ids:
        train_rows(model, token_ids)
    for path, layer in tables_of(model).items():
        if new_token_ids and path not in token_rows_of(model):  # no trained rows record its new ones
            as_head(path, layer).weight.is_changed = True


def _builtin(value: T) -> T:
    """A sweep's values are often NumPy scalars, which no config file can hold."""
    return value.item() if isinstance(value, np.generic) else value


def _listed(values: Sequence[T] | None) -> tuple[T, ...]:
    """One name may stand for a list of it."""
    if values is None:
        return ()
    return tuple(map(_builtin, np.ravel(np.array(values, dtype=object))))


def add_lora(
    model: nn.Layer,
    rank: int = 8,
    alpha: float | None = None,
    *,
    dropout: float = 0.0,
    target_modules: Sequence[str] | None = None,
    rslora: bool = False,
    plus_scale: float = 1.0,
    seed: int = 0,
    use_dora: bool = False,
    rank_pattern: Mapping[str, int] | None = None,
    alpha_pattern: Mapping[str, float] | None = None,
    modules_to_save: Sequence[str] | None = None,
    trainable_token_indices: Sequence[int] | None = None,
    additional_special_tokens: Sequence[str] | None = None,
    tokenizer: "PretrainedTokenizerFast | None" = None,
) -> nn.Layer:
    """Freezes the model and adds LoRA to it in place; returns it.

    Args:
        model: One from `load_model`, or a stock PaddleNLP model.
        rank: The rank of each term.
        alpha: Each term is scaled by alpha / rank. It is twice the rank by default, or 4 with `rslora`.
        dropout: On the input of each term.
        target_modules: Layer names (`q_proj`), or regular expressions for whole paths. The default is every linear
            layer but the head.
        rslora: Scale by alpha / sqrt(rank).
        plus_scale: How many times the learning rate the B matrices get.
        seed: Of the A matrices.
        use_dora: Also train the length of each output's weights.
        rank_pattern, alpha_pattern: Other values for some layers, as `{"v_proj": 16}`. A layer's first match holds.
        modules_to_save: Layers to train whole. A tied embedding and head are one weight, and stay tied.
        trainable_token_indices: Tokens whose rows of the embedding and the head are trained.
        additional_special_tokens: Tokens to add to the model and to `tokenizer`, which is one of `load_tokenizer`'s.
    """
    config = LoraConfig(
        rank=_builtin(rank),
        alpha=_builtin(alpha),
        dropout=_builtin(dropout),
        rslora=bool(rslora),
        plus_scale=_builtin(plus_scale),
        target_modules=_listed(target_modules),
        use_dora=bool(use_dora),
        rank_pattern={name: _builtin(value) for name, value in (rank_pattern or {}).items()},
        alpha_pattern={name: _builtin(value) for name, value in (alpha_pattern or {}).items()},
    )
    _remove_provisional_lora(model)
    check_takes_lora(model)
    added_ids: list[int] = []
    new_ids: list[int] = []
    if additional_special_tokens:
        require_tables(model, "additional_special_tokens")
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer is None:
            raise UserError("additional_special_tokens go into the tokenizer too. Pass tokenizer=load_tokenizer(...).")
        added_ids, new_ids = add_special_tokens(tokenizer.backend_tokenizer, additional_special_tokens)
    token_ids = [*_listed(trainable_token_indices), *added_ids]
    start_lora(model, config, seed, _listed(modules_to_save), token_ids, new_ids)
    return model
