"""The tables of reference/keys.md, from the declarations in paddle_trainers/config/."""

import json
import posixpath
from collections.abc import Iterable
from dataclasses import MISSING, fields
from pathlib import Path

from paddle_trainers import FinetuneArguments
from paddle_trainers.config import inherited, script_keys
from paddle_trainers.config.federated import federated_key_groups
from paddle_trainers.config.finetune import finetune_key_groups
from paddle_trainers.config.inference import CHAT_KEYS, GENERATE_KEYS, InferenceSettings
from paddle_trainers.config.inherited_help import INHERITED_HELP
from paddle_trainers.config.keys import Effect, Key, KeyGroup, keys_with, own_keys

_DOCS = Path(__file__).parent.parent


def _sections(groups: Iterable[KeyGroup]) -> str:
    sections = []
    for group in groups:
        sections.append(f"### {group.title}")
        if group.page:
            sections.append(f"See {_link(group.page)}.")
        sections.append(_table(["Key", "Default", "Meaning", "Only for"], [_row(each) for each in group.keys]))
    return "\n\n".join(sections)


def _common_keys() -> str:
    """Those that PaddleNLP declares, and we honour."""
    defaults = {field.name: field.default for field in fields(FinetuneArguments)}
    sections = []
    for title, helps in INHERITED_HELP.items():
        rows = [[f"`{name}`", _default(defaults[name]), meaning] for name, meaning in helps.items()]
        sections += [f"### {title}", _table(["Key", "Default", "Meaning"], rows)]
    return "\n\n".join(sections)


def _inference_keys() -> str:
    own = own_keys(InferenceSettings)
    shared = [name for name in GENERATE_KEYS if name not in {each.name for each in own}]
    table = _table(["Key", "Default", "Meaning"], [_row(each)[:3] for each in own])
    not_for_chat = _names(name for name in GENERATE_KEYS if name not in CHAT_KEYS)
    return f"{table}\n\nThey also take these of `finetune`: {_names(shared)}.\n\n`chat` does not take {not_for_chat}."


def _row(declared: Key) -> list[str]:
    meaning = declared.help
    if declared.page:
        meaning += f" See {_link(declared.page)}."
    return [f"`{declared.name}`", _default(declared.default), meaning, _conditions(declared)]


def _default(value: object) -> str:
    if value in (None, "", MISSING):
        return ""
    value = getattr(value, "value", value)  # of an enum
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
    for helps in INHERITED_HELP.values():
        listed.update(helps)
    missing = [field.name for field in fields(FinetuneArguments) if field.name not in listed]
    if missing:
        raise SystemExit(f"Add these keys to config/inherited_help.py: {', '.join(missing)}")
    rows = [[kind, _names(names)] for kind, names in {"Earlier names of ours": script_keys.RENAMED, **kinds}.items()]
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
    """`page` is a path within docs/."""
    title = (_DOCS / page.partition("#")[0]).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
    return f"[{title}]({posixpath.relpath(page, 'reference')})"


def _table(titles: list[str], rows: list[list[str]]) -> str:
    lines = [_line(titles), "|---" * len(titles) + "|", *map(_line, rows)]
    return "\n".join(lines)


def _line(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


PARTS = {
    "common": _common_keys,
    "finetune": lambda: _sections(finetune_key_groups()),
    "inference": _inference_keys,
    "paddlenlp": _paddlenlps_keys,
    "effects": _effects,
    "federate": lambda: _sections(federated_key_groups()),
}
