"""Names what differs between two descriptions, such as two workloads or two configs."""

import json
from collections.abc import Collection, Iterable, Mapping

_MAX_LISTED = 8
_MAX_VALUE_LENGTH = 80


def differences(old: Mapping[str, object], new: Mapping[str, object], skip: Collection[str] = ()) -> dict[str, str]:
    """By key, `key: old -> new` for each value that differs. Nested keys are joined with dots.

    A top-level key that one side lacks is passed over, so that a version which records more can be compared.
    """
    found: dict[str, str] = {}
    for key in old:
        if key in new and key not in skip:
            found.update(_value_differences(key, old[key], new[key]))
    return found


def join_differences(texts: Iterable[str]) -> str:
    """The first few, and a count of the rest."""
    listed = list(texts)
    if len(listed) > _MAX_LISTED:
        listed = [*listed[:_MAX_LISTED], f"and {len(listed) - _MAX_LISTED} more"]
    return "; ".join(listed)


def _value_differences(name: str, old: object, new: object) -> dict[str, str]:
    if old == new:
        return {}
    if not isinstance(old, Mapping) or not isinstance(new, Mapping):
        return {name: f"{name}: {_short_json(old)} -> {_short_json(new)}"}
    found: dict[str, str] = {}
    for key in {**old, **new}:
        found.update(_value_differences(f"{name}.{key}", old.get(key), new.get(key)))
    return found


def _short_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    return text[: _MAX_VALUE_LENGTH - 3] + "..."
