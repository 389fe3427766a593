"""What an adapter or a fusion is made of. The options have the names of the `adapters` library. Imports no Paddle."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TypeAlias

from paddle_trainers.errors import UserError, nearest

# Each non_linearity, and its name in the kernels.
NON_LINEARITIES = {"relu": "relu", "swish": "silu", "silu": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh"}
_INITS = ("bert", "mam_adapter", "houlsby")
_RATE = "at least 0 and below 1"


def check_name(name: object, what: str) -> str:
    """A name becomes part of a file's name, so it may hold nothing that leads out of a folder."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w,-]+", name) or len(name.encode()) > 200:
        raise UserError(
            f"{name!r} cannot name {what}. Use letters, digits, commas, - and _, and no more than 200 bytes of them."
        )
    return name


def _is_positive(value: float | str) -> bool:
    return type(value) in (int, float) and 0 < float(value) < math.inf


def _is_rate(value: float) -> bool:
    return type(value) in (int, float) and 0 <= value < 1


def _is_list_of(value: object, item_type: type) -> bool:
    return isinstance(value, list | tuple) and all(type(item) is item_type for item in value)


@dataclass(frozen=True)
class _CheckedConfig:
    """Options come from config files and saved folders, so their types are checked as well as their values."""

    def __post_init__(self) -> None:
        for option in fields(self):
            if option.type is bool:
                self._require(option.name, type(getattr(self, option.name)) is bool, "true or false")

    def _require(self, option: str, holds: bool, rule: str) -> None:
        if not holds:
            raise UserError(f"The adapter option {option} must be {rule}, not {getattr(self, option)!r}.")


@dataclass(frozen=True)
class BottleneckConfig(_CheckedConfig):
    """A(u) = scaling x up(non_linearity(down(u))), of inner width hidden size / reduction_factor. These are seq_bn.

    A sublayer with input x and output f ends in norm(x + f + A(u)). u is x if `is_parallel`, else norm(x + f) if
    `original_ln_before`, else f.
    """

    mh_adapter: bool = False  # after the attention
    output_adapter: bool = True  # after the feed-forward
    reduction_factor: float | Mapping[str, float] = 16  # or one for each layer's number and for "default"
    non_linearity: str = "relu"
    original_ln_before: bool = True
    is_parallel: bool = False
    scaling: float | str = 1.0  # or "learned", or "channel"
    init_weights: str = "bert"
    ln_before: bool = False
    ln_after: bool = False
    use_gating: bool = False
    dropout: float = 0.0
    leave_out: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        factors = self._factors_by_layer()
        self._require(
            "reduction_factor",
            all(re.fullmatch("default|[0-9]+", layer) and _is_positive(factor) for layer, factor in factors.items()),
            "above 0, or such a number for each layer's number or 'default'",
        )
        non_linearities = list(NON_LINEARITIES)
        self._require("non_linearity", self.non_linearity in non_linearities, f"one of {', '.join(non_linearities)}")
        is_learned = self.scaling in ("learned", "channel")
        self._require("scaling", is_learned or _is_positive(self.scaling), "above 0, 'learned' or 'channel'")
        self._require("init_weights", self.init_weights in _INITS, f"one of {', '.join(_INITS)}")
        self._require("dropout", _is_rate(self.dropout), _RATE)
        names_layers = _is_list_of(self.leave_out, int) and all(layer >= 0 for layer in self.leave_out)
        self._require("leave_out", names_layers, "a list of layers' numbers")
        if self.is_parallel:
            self._require("original_ln_before", not self.original_ln_before, "false with is_parallel")

        # So that a config equals itself after a trip through JSON.
        object.__setattr__(self, "leave_out", tuple(self.leave_out))
        if isinstance(self.reduction_factor, Mapping):
            object.__setattr__(self, "reduction_factor", factors)

    def _factors_by_layer(self) -> dict[str, float]:
        if isinstance(self.reduction_factor, Mapping):
            return {str(layer): factor for layer, factor in self.reduction_factor.items()}
        return {"default": self.reduction_factor}

    def named_layers(self) -> list[int]:
        """The layers that the options name by number."""
        return [*self.leave_out, *(int(layer) for layer in self._factors_by_layer() if layer != "default")]

    def inner_width(self, layer: int, width: int) -> int:
        factors = self._factors_by_layer()
        factor = factors.get(str(layer), factors.get("default"))
        if factor is None:
            raise UserError(f"reduction_factor has no entry for layer {layer}. Add one, or one for 'default'.")
        return max(1, int(width // factor))


@dataclass(frozen=True)
class FusionConfig(_CheckedConfig):
    """Each token takes value(sum of a_k y_k), where a = softmax over k of query(u) . key(y_k) / temperature."""

    value: bool = True
    regularization: bool = True  # whether the value matrices are kept near the identity
    temperature: bool = False
    dropout_prob: float | None = None  # on the scores; by default the model's attention dropout

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropout_prob is not None:
            self._require("dropout_prob", _is_rate(self.dropout_prob), _RATE)
        if not self.value:
            self._require("regularization", not self.regularization, "false without value")


@dataclass(frozen=True)
class LoraConfig(_CheckedConfig):
    """A linear layer x W gains scale x dropout(x) A B. For `add_lora`, a named adapter and a saved folder alike."""

    rank: int = 8
    alpha: float | None = None  # see `effective_alpha`
    dropout: float = 0.0
    rslora: bool = False
    plus_scale: float = 1.0  # B learns at this multiple of the rate
    target_modules: tuple[str, ...] = ()  # layers' names or patterns; by default every linear layer but the head
    use_dora: bool = False
    rank_pattern: dict[str, int] | None = None  # the ranks of the layers that these patterns match
    alpha_pattern: dict[str, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("rank", type(self.rank) is int and self.rank > 0, "a whole number above 0")
        if self.alpha is not None:
            self._require("alpha", _is_positive(self.alpha), "above 0")
        self._require("dropout", _is_rate(self.dropout), _RATE)
        self._require("plus_scale", _is_positive(self.plus_scale), "above 0")
        self._require("target_modules", _is_list_of(self.target_modules, str), "a list of names")
        object.__setattr__(self, "target_modules", tuple(self.target_modules))
        for name in ("rank_pattern", "alpha_pattern"):
            patterns = getattr(self, name) or None
            object.__setattr__(self, name, patterns)
            if patterns is not None:
                is_valid = isinstance(patterns, dict) and all(map(_is_positive, patterns.values()))
                self._require(name, is_valid, "an object with a number above 0 for each name")
        self._require("rank_pattern", _is_list_of(list((self.rank_pattern or {}).values()), int), "whole numbers")

    @property
    def effective_alpha(self) -> float:
        if self.alpha is not None:
            return self.alpha
        return 4 if self.rslora else 2 * self.rank

    @property
    def scale(self) -> float:
        return self.effective_alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


AdapterConfig: TypeAlias = BottleneckConfig | FusionConfig | LoraConfig

_PARALLEL = BottleneckConfig(is_parallel=True, original_ln_before=False, reduction_factor=2, init_weights="mam_adapter")
ADAPTER_PRESETS: dict[str, AdapterConfig] = {
    "seq_bn": BottleneckConfig(),
    "double_seq_bn": BottleneckConfig(mh_adapter=True, non_linearity="swish", original_ln_before=False),
    "par_bn": replace(_PARALLEL, scaling=4.0),
    "scaled_par_bn": replace(_PARALLEL, scaling="learned"),
    "lora": LoraConfig(),
}
FUSION_PRESETS: dict[str, AdapterConfig] = {
    "dynamic": FusionConfig(),
    "static": FusionConfig(value=False, regularization=False),
}


def configured(preset: str, presets: Mapping[str, AdapterConfig], options: Mapping[str, object]) -> AdapterConfig:
    """The preset, with some options changed."""
    if not isinstance(preset, str) or preset not in presets:
        raise UserError(f"{preset!r} is not one of {', '.join(presets)}.{nearest(str(preset), presets)}")
    defaults = vars(presets[preset])
    for name in options:
        if name not in defaults:
            raise UserError(f"{preset} has no option {name!r}.{nearest(name, defaults)} It has: {', '.join(defaults)}.")
    return type(presets[preset])(**{**defaults, **options})
