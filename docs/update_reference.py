"""Writes the tables of docs/configuration.md from the declarations in paddle_trainers/config/.

python docs/update_configuration.py
"""

import json
import re
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from paddle_trainers import FinetuneArguments
from paddle_trainers.config import inherited, script_keys
from paddle_trainers.config.federated import federated_key_groups
from paddle_trainers.config.finetune import finetune_key_groups
from paddle_trainers.config.keys import Effect, Key, KeyGroup, keys_with

PAGE = Path(__file__).with_name("configuration.md")
_GENERATED = re.compile(r"(<!-- generated: (?P<name>[\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def updated(page: str) -> str:
    """The page, with each part between `<!-- generated: NAME -->` and `<!-- end -->` written anew."""
    parts = {
        "finetune": _sections(finetune_key_groups()),
        "paddlenlp": _paddlenlps_keys(),
        "effects": _effects(),
        "federate": _sections(federated_key_groups()),
    }
    return _GENERATED.sub(lambda match: f"{match[1]}\n{parts[match['name']]}\n\n{match[3]}", page)


def _sections(groups: Iterable[KeyGroup]) -> str:
    sections = []
    for group in groups:
        sections.append(f"### {group.title}")
        if group.page:
            sections.append(f"See {_link(group.page)}.")
        sections.append(_table(["Key", "Default", "Meaning", "Only for"], [_row(each) for each in group.keys]))
    return "\n\n".join(sections)


def _row(declared: Key) -> list[str]:
    meaning = declared.help
    if declared.page:
        meaning += f" See {_link(declared.page)}."
    return [f"`{declared.name}`", _default(declared.default), meaning, _conditions(declared)]


def _default(value: object) -> str:
    if value is None or value == "":
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _conditions(declared: Key) -> str:
    choices = {"task": declared.tasks, "loss": declared.losses, "method": declared.methods}
    conditions = [f"{subject} {', '.join(values)}" for subject, values in choices.items() if values]
    if declared.needs:
        conditions.append(f"runs with `{declared.needs}`")
    return "; ".join(conditions)


def _paddlenlps_keys() -> str:
    kinds = {
        "Without effect": [*inherited.HARMLESS, *script_keys.WITHOUT_EFFECT, *script_keys.ENCODER_DROPOUT],
        "Split models only": inherited.PADDLENLP_ONLY,
        "Refused": [*inherited.REFUSED, *script_keys.NOT_OFFERED],
        "Settings of a refused key": [name for each in script_keys.NOT_OFFERED.values() for name in each.settings],
    }
    listed = {declared.name for group in finetune_key_groups() for declared in group.keys}
    for names in kinds.values():
        listed.update(names)
    honoured = [field.name for field in fields(FinetuneArguments) if field.name not in listed]
    honoured += script_keys.RENAMED
    rows = [[kind, _names(names)] for kind, names in {"Honoured": honoured, **kinds}.items()]
    return _table(["Kind", "Keys"], rows)


def _effects() -> str:
    rows = [
        ["A checkpoint is refused", _names(keys_with(FinetuneArguments, Effect.REFUSES_RESUME))],
        ["A checkpoint resumes, with a notice", _names(keys_with(FinetuneArguments, Effect.CHANGES_TRAINING))],
    ]
    return _table(["After a change", "Keys"], rows)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _link(page: str) -> str:
    return f"[{page.partition('#')[0]}]({page})"


def _table(titles: list[str], rows: list[list[str]]) -> str:
    lines = [_line(titles), "|---" * len(titles) + "|", *map(_line, rows)]
    return "\n".join(lines)


def _line(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
