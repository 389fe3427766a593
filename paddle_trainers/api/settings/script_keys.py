"""Applies config/script_keys.py to the keys that `finetune` was given."""

from collections.abc import Mapping

from paddle_trainers.api.settings.conversion import Words
from paddle_trainers.api.settings.given import GivenValue, typed_value
from paddle_trainers.config import script_keys
from paddle_trainers.config.checks import one_of
from paddle_trainers.config.quantization import UNQUANTIZED
from paddle_trainers.config.task_names import DECODER_TASKS
from paddle_trainers.console import notice
from paddle_trainers.errors import UserError

_OFF = ("false", "0", "no", "none", "")
_SETTINGS_OF_OTHERS = {name for each in script_keys.NOT_OFFERED.values() for name in each.settings}


def without_script_keys(given: Mapping[str, GivenValue]) -> dict[str, GivenValue]:
    """Checks the keys that only PaddleNLP's run_finetune.py has, and leaves ours."""
    kept = {}
    for name, each in given.items():
        if name in script_keys.NOT_OFFERED:
            _refuse_if_on(name, each)
        elif name in script_keys.WITHOUT_EFFECT:
            _check_value(name, each)
        elif name in script_keys.ENCODER_DROPOUT:
            _refuse_for_encoders(name, each, given.get("task"))
        elif name == "weight_quantize_algo" and each.value is not None and not _is_on(each.value):
            kept[name] = each._replace(value=UNQUANTIZED)
        elif name not in _SETTINGS_OF_OTHERS:
            kept[name] = each
    for old_name, name in script_keys.RENAMED.items():
        _rename(kept, old_name, name)
    return kept


def name_idle_noise(given: Mapping[str, GivenValue]) -> None:
    """In transformers, neftune_noise_alpha alone turns the noise on."""
    alpha = given.get("neftune_noise_alpha")
    if alpha is not None and alpha.value is not None and "neftune" not in given:
        notice("neftune_noise_alpha has no effect, since neftune is not set. Set neftune to add the noise.")


def _refuse_if_on(name: str, given: GivenValue) -> None:
    declared = script_keys.NOT_OFFERED[name]
    if not _is_on(given.value):
        return
    if declared.off_value and typed_value(name, given, float) == declared.off_value:
        return
    raise UserError(f"In {given.source}, {name} is on, and {declared.reason}.")


def _check_value(name: str, given: GivenValue) -> None:
    if given.value is None:
        return
    value = typed_value(name, given, script_keys.WITHOUT_EFFECT[name])
    if name == "recompute_granularity":
        one_of(script_keys.RECOMPUTE_GRANULARITIES)(name, value)


def _refuse_for_encoders(name: str, given: GivenValue, task: GivenValue | None) -> None:
    if given.value is None:
        return
    typed_value(name, given, float)
    if task is not None and task.value is not None and typed_value("task", task, str) not in DECODER_TASKS:
        raise UserError(f"In {given.source}, {name} would be ignored. Set it in the model's config.json instead.")


def _rename(given: dict[str, GivenValue], old_name: str, name: str) -> None:
    """A flag wins over a file under either name."""
    old = given.pop(old_name, None)
    if old is None or old.value is None:
        return
    value = typed_value(old_name, old, bool)
    new = given.get(name)
    if new is None or new.value is None or (old.wins and not new.wins):
        given[name] = old
    elif new.source == old.source and typed_value(name, new, bool) != value:
        raise UserError(f"In {old.source}, {old_name} and {name} are one setting, and they differ. Remove one.")


def _is_on(value: object) -> bool:
    if isinstance(value, Words):
        value = value[0] if value else True
    return str(value).lower() not in _OFF
