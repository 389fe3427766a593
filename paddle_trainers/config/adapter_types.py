"""What an adapter or a fusion is made of. The options have the names of the `adapters` library. Imports no Paddle."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

from paddle_trainers.errors import UserError, nearest

# Each non_linearity, and its name in the kernels.
NON_LINEARITIES = {"relu": "relu", "swish": "silu", "silu": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh"}
_INITS = ("bert", "mam_adapter", "houlsby")


def check_name(name: Any, what: str) -> str:
    """A name becomes part of a file's name, so it may hold nothing that leads out of a folder."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w,-]+", name) or len(name.encode()) > 200:
        raise UserError(
            f"{name!r} cannot name {what}. Use letters, digits, commas, - and _, and no more than 200 bytes of them."
        )
    return name


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _is_rate(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1


def _require(config: Any, rules: Mapping[str, tuple[bool, str]]) -> None:
    flags = {f.name: (type(getattr(config, f.name)) is bool, "true or false") for f in fields(config) if f.type is bool}
    for name, (holds, rule) in {**flags, **rules}.items():
        if not holds:
            raise UserError(f"The adapter option {name} must be {rule}, not {getattr(config, name)!r}.")


@dataclass(frozen=True)
class BottleneckConfig:
    """A(u) = scaling x up(non_linearity(down(u))), of inner width hidden size / reduction_factor. These are seq_bn.

    A sublayer with input x and output f ends in norm(x + f + A(u)). u is x if `is_parallel`, else norm(x + f) if
    `original_ln_before`, else f.
    """

    mh_adapter: bool = False  # after the attention
    output_adapter: bool = True  # after the feed-forward
    reduction_factor: Any = 16  # a number, or one for each layer's number and for "default"
    non_linearity: str = "relu"
    original_ln_before: bool = True
    is_parallel: bool = False
    scaling: Any = 1.0  # a number, "learned" or "channel"
    init_weights: str = "bert"
    ln_before: bool = False
    ln_after: bool = False
    use_gating: bool = False
    dropout: float = 0.0
    leave_out: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        factor, skipped = self.reduction_factor, self.leave_out
        by_layer = {str(key): x for key, x in factor.items()} if isinstance(factor, Mapping) else {"default": factor}
        fits = all(re.fullmatch("default|[0-9]+", key) and _is_positive(x) for key, x in by_layer.items())
        numbered = isinstance(skipped, list | tuple) and all(type(number) is int and number >= 0 for number in skipped)
        scales = self.scaling in ("learned", "channel") or _is_positive(self.scaling)
        rules = {
            "reduction_factor": (fits, "above 0, or such a number for each layer's number or 'default'"),
            "non_linearity": (self.non_linearity in [*NON_LINEARITIES], f"one of {', '.join(NON_LINEARITIES)}"),
            "scaling": (scales, "above 0, 'learned' or 'channel'"),
            "init_weights": (self.init_weights in _INITS, f"one of {', '.join(_INITS)}"),
            "dropout": (_is_rate(self.dropout), "at least 0 and below 1"),
            "leave_out": (numbered, "a list of layers' numbers"),
            "original_ln_before": (not (self.is_parallel and self.original_ln_before), "false with is_parallel"),
        }
        _require(self, rules)
        object.__setattr__(self, "leave_out", tuple(skipped))
        object.__setattr__(self, "reduction_factor", by_layer if isinstance(factor, Mapping) else factor)

    def inner_width(self, layer: int, width: int) -> int:
        factor = self.reduction_factor
        if isinstance(factor, Mapping) and (factor := factor.get(str(layer), factor.get("default"))) is None:
            raise UserError(f"reduction_factor has no entry for layer {layer}. Add one, or one for 'default'.")
        return max(1, int(width // factor))


@dataclass(frozen=True)
class FusionConfig:
    """Each token takes value(sum of a_k y_k), where a = softmax over k of query(u) . key(y_k) / temperature."""

    value: bool = True
    regularization: bool = True  # whether the value matrices are held near the identity
    temperature: bool = False
    dropout_prob: float | None = None  # on the scores; by default the model's attention dropout

    def __post_init__(self) -> None:
        rate = self.dropout_prob is None or _is_rate(self.dropout_prob)
        rules = {"regularization": (bool(self.value) or not self.regularization, "false without value")}
        _require(self, {"dropout_prob": (rate, "at least 0 and below 1"), **rules})


@dataclass(frozen=True)
class LoraConfig:
    """The arguments of `add_lora`."""

    rank: int = 8
    alpha: float | None = None
    dropout: float = 0.0
    rslora: bool = False
    plus_scale: float = 1.0
    target_modules: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        targets = self.target_modules
        rules = {
            "rank": (type(self.rank) is int and self.rank > 0, "a whole number above 0"),
            "alpha": (self.alpha is None or _is_positive(self.alpha), "above 0"),
            "dropout": (_is_rate(self.dropout), "at least 0 and below 1"),
            "plus_scale": (_is_positive(self.plus_scale), "above 0"),
            "target_modules": (isinstance(targets, list | tuple) and {*map(type, targets)} <= {str}, "a list of names"),
        }
        _require(self, rules)
        object.__setattr__(self, "target_modules", tuple(targets))


Config: TypeAlias = BottleneckConfig | FusionConfig | LoraConfig
KINDS: dict[str, type] = {"bottleneck": BottleneckConfig, "fusion": FusionConfig, "lora": LoraConfig}
_PARALLEL = BottleneckConfig(is_parallel=True, original_ln_before=False, reduction_factor=2, init_weights="mam_adapter")
ADAPTER_PRESETS: dict[str, Config] = {
    "seq_bn": BottleneckConfig(),
    "double_seq_bn": BottleneckConfig(mh_adapter=True, non_linearity="swish", original_ln_before=False),
    "par_bn": replace(_PARALLEL, scaling=4.0),
    "scaled_par_bn": replace(_PARALLEL, scaling="learned"),
    "lora": LoraConfig(),
}
FUSION_PRESETS: dict[str, Config] = {"dynamic": FusionConfig(), "static": FusionConfig(False, False)}


def configured(preset: str, presets: Mapping[str, Config], options: Mapping[str, Any]) -> Config:
    """The preset, with some options changed."""
    if not isinstance(preset, str) or preset not in presets:
        raise UserError(f"{preset!r} is not one of {', '.join(presets)}.{nearest(str(preset), presets)}")
    known = vars(presets[preset])
    for name in (name for name in options if name not in known):
        raise UserError(f"{preset} has no option {name!r}.{nearest(name, known)} It has: {', '.join(known)}.")
    return type(presets[preset])(**{**known, **options})
