"""How setups and configs are spelled in adapters.json, and in the identity that a checkpoint must match to resume.

Files of released versions hold these spellings. So they are written out here, and not taken from the classes' names,
fields or `repr`, which may then change. Imports no Paddle.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple, TypeAlias

from paddle_trainers.adapters.composition import Average, Composition, Fuse, Parallel, Setup, Stack, names_in
from paddle_trainers.config.adapter_types import AdapterConfig, BottleneckConfig, FusionConfig, LoraConfig

SetupJson: TypeAlias = str | dict[str, Any] | None


class _ConfigForm(NamedTuple):
    config_class: type[AdapterConfig]
    identity_name: str
    options: tuple[str, ...]  # those of format 1, in their order


# By the "kind" of adapters.json.
_CONFIG_FORMS = {
    "bottleneck": _ConfigForm(
        BottleneckConfig,
        "BottleneckConfig",
        (
            "mh_adapter",
            "output_adapter",
            "reduction_factor",
            "non_linearity",
            "original_ln_before",
            "is_parallel",
            "scaling",
            "init_weights",
            "ln_before",
            "ln_after",
            "use_gating",
            "dropout",
            "leave_out",
        ),
    ),
    "fusion": _ConfigForm(FusionConfig, "FusionConfig", ("value", "regularization", "temperature", "dropout_prob")),
    "lora": _ConfigForm(
        LoraConfig, "LoraConfig", ("rank", "alpha", "dropout", "rslora", "plus_scale", "target_modules")
    ),
}
_COMPOSITIONS: dict[str, type[Composition]] = {"Stack": Stack, "Fuse": Fuse, "Average": Average, "Parallel": Parallel}


def config_kind(config: AdapterConfig) -> str:
    return next(kind for kind, form in _CONFIG_FORMS.items() if isinstance(config, form.config_class))


def config_to_json(config: AdapterConfig) -> dict[str, Any]:
    """An option that format 1 lacks appears only when it is set, so that a run without it is stored as before."""
    options = {name: getattr(config, name) for name in _CONFIG_FORMS[config_kind(config)].options}
    for option in fields(config):
        value = getattr(config, option.name)
        if option.name not in options and value != option.default:
            options[option.name] = value
    return options


def format_version(config: AdapterConfig) -> int:
    """The first that can hold the config. Version 2 added LoRA's `use_dora`, `rank_pattern` and `alpha_pattern`."""
    return 1 if tuple(config_to_json(config)) == _CONFIG_FORMS[config_kind(config)].options else 2


def config_from_json(kind: str, options: dict[str, Any]) -> AdapterConfig:
    return _CONFIG_FORMS[kind].config_class(**options)


def _composition_name(composition: Composition) -> str:
    return next(name for name, cls in _COMPOSITIONS.items() if isinstance(composition, cls))


def _composition_options(composition: Composition) -> dict[str, object]:
    if isinstance(composition, Fuse):
        return {"name": composition.name}
    if isinstance(composition, Average):
        return {"weights": composition.weights}
    return {}


def setup_to_json(setup: Setup | None) -> SetupJson:
    if not isinstance(setup, Composition):
        return setup
    members = [setup_to_json(member) for member in setup.members]
    return {"block": _composition_name(setup), "members": members, **_composition_options(setup)}


def setup_from_json(value: str | dict[str, Any]) -> Setup:
    if not isinstance(value, dict):
        return value
    options = dict(value)
    composition_class = _COMPOSITIONS[options.pop("block")]
    members = [setup_from_json(member) for member in options.pop("members")]
    return composition_class(*members, **options)


def fuse_from_json(value: SetupJson) -> Fuse | None:
    if value is None:
        return None
    fuse = setup_from_json(value)
    if not isinstance(fuse, Fuse):
        raise ValueError(f"{fuse!r} is no Fuse")
    return fuse


def _call_text(name: str, arguments: list[str], options: dict[str, object]) -> str:
    keywords = [f"{option}={value!r}" for option, value in options.items()]
    return f"{name}({', '.join(arguments + keywords)})"


def _setup_text(setup: Setup | None) -> str:
    if not isinstance(setup, Composition):
        return repr(setup)
    members = [_setup_text(member) for member in setup.members]
    return _call_text(_composition_name(setup), members, _composition_options(setup))


def _config_text(config: AdapterConfig) -> str:
    return _call_text(_CONFIG_FORMS[config_kind(config)].identity_name, [], config_to_json(config))


def setup_identity(setup: Setup | None, configs: Mapping[str, AdapterConfig]) -> str:
    """The setup and the configs of its names, such as: 'a' of {'a': LoraConfig(rank=8, ...)}"""
    entries = [f"{name!r}: {_config_text(configs[name])}" for name in names_in(setup)]
    return f"{_setup_text(setup)} of {{{', '.join(entries)}}}"
