"""Which of a model's layers a user's names and patterns mean. A layer has our path, and its path in transformers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from paddle_trainers.adapters.sites import backbone_of
from paddle_trainers.errors import UserError, nearest
from paddle_trainers.framework import nn
from paddle_trainers.models.families import family_of_model
from paddle_trainers.models.frozen.layers import quantization_of

Value = TypeVar("Value")
ALL_LINEAR = "all-linear"


def _matches(path: str, name: str, *, at_any_depth: bool = False) -> bool:
    """`name` is the end of the path, or a pattern: for the whole path, or `at_any_depth` for its end too."""
    pattern = rf"(.*\.)?({name})" if at_any_depth else name
    try:
        return f".{path}".endswith(f".{name}") or re.fullmatch(pattern, path) is not None
    except re.error as error:
        raise UserError(f"The LoRA target {name!r} is neither a layer's name nor a pattern ({error}).") from error


def _last_part(path: str) -> str:
    return path.rpartition(".")[2]


def torch_paths(model: nn.Layer, paths: Iterable[str]) -> dict[str, str]:
    """By our path. `model` may be a backbone alone."""
    family = family_of_model(model)
    if not family.is_supported:
        return {path: path for path in paths}
    prefix = f"{family.backbone_name}." if backbone_of(model) is model else ""
    return {path: family.torch_name(prefix + path) for path in paths}


def _no_match(what: str, name: str, torch_names: Mapping[str, str]) -> UserError:
    names = sorted({_last_part(path) for pair in torch_names.items() for path in pair} - {""})
    names = [each for each in names if not each.isdigit()]
    return UserError(f"{what} {name!r}.{nearest(name, names)} The model has: {', '.join(names)}.")


def _named(torch_names: Mapping[str, str], name: str) -> list[str]:
    """The layers that we call so, or if there are none, those that transformers does."""
    ours = [path for path in torch_names if _matches(path, name)]
    return ours or [path for path, torch_path in torch_names.items() if _matches(torch_path, name)]


def targeted(model: nn.Layer, linears: Sequence[str], tables: Sequence[str], targets: Sequence[str]) -> set[str]:
    """The paths that get LoRA. A pattern for linear layers takes in the embedding or the head only if it names them."""
    linear_names = torch_paths(model, linears)
    table_names = torch_paths(model, tables)
    chosen = set()
    for target in targets or [ALL_LINEAR]:
        if target == ALL_LINEAR:
            chosen |= {path for path in linears if "lm_head" not in path}
            continue
        found = _named(linear_names, target)
        found_tables = _named(table_names, target)
        if found:
            spelled = [path for path in tables if _last_part(path) in target or _last_part(table_names[path]) in target]
            found_tables = [path for path in found_tables if path in spelled]
        if not (found or found_tables):
            raise _no_match("No linear layer matches the LoRA target", target, linear_names | table_names)
        chosen.update(found, found_tables)
    return chosen


def modules_named(model: nn.Layer, names: Sequence[str], *, required: bool = True) -> list[nn.Layer]:
    """The layers of `modules_to_save`. Where the two libraries mean different layers by a name, transformers wins."""
    layers = {path: layer for path, layer in model.named_sublayers() if layer.parameters() or _is_quantized(layer)}
    torch_names = torch_paths(model, layers)
    chosen = []
    for name in names:
        paths = [path for path in layers if _matches(torch_names[path], name)] or _named(torch_names, name)
        if required and not paths:
            raise _no_match("No layer matches the entry of modules_to_save", name, torch_names)
        if any(_is_quantized(layers[path]) for path in paths):
            raise UserError(
                f"modules_to_save has {name!r}, whose weights are quantized and cannot be trained whole. "
                "Remove that entry, or use the unquantized model."
            )
        chosen += [layers[path] for path in paths]
    return chosen


def _is_quantized(layer: nn.Layer) -> bool:
    return quantization_of(layer) is not None


def by_pattern(key: str, patterns: Mapping[str, Value] | None, torch_names: Mapping[str, str]) -> dict[str, Value]:
    """The values of `rank_pattern` or `alpha_pattern` by path. As in peft, a layer's first match holds."""
    values: dict[str, Value] = {}
    for pattern, value in (patterns or {}).items():
        paths = [path for path, other in torch_names.items() if _either_matches(pattern, path, other)]
        if not paths:
            raise _no_match(f"No layer with LoRA matches the entry of {key}", pattern, torch_names)
        values = dict.fromkeys(paths, value) | values
    return values


def _either_matches(pattern: str, path: str, torch_path: str) -> bool:
    return _matches(path, pattern, at_any_depth=True) or _matches(torch_path, pattern, at_any_depth=True)
