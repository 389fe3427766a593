"""Where a chat template's Jinja source comes from: a model's folder, a file, or the setting itself."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_trainers.data.io.encodings import detect_encoding, open_text
from paddle_trainers.errors import UserError
from paddle_trainers.storage import read_json_object

DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


def folder_template(folder: Path) -> str | None:
    for name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"):
        source = _file_template(folder / name) if (folder / name).is_file() else None
        if source:
            return source
    return None


def named_template(setting: str | dict[str, Any]) -> str:
    """The template that the `chat_template` setting spells out or points to."""
    if isinstance(setting, dict):
        return _from_rounds(setting)
    if "{{" in setting or "{%" in setting:
        return setting
    path = Path(setting).expanduser()
    if os.path.isdir(path):
        source = folder_template(path)
    elif os.path.isfile(path):
        source = _file_template(path)
    else:
        raise UserError(f"chat_template {setting[:200]!r} is not a file, a Jinja template, 'default' or 'none'.")
    if not source:
        raise UserError(f"chat_template names {path}, which holds no chat template.")
    return source


def with_defaults(source: str, variables: Mapping[str, object]) -> str:
    """The template with defaults for these variables, so that they go wherever it is saved. A caller's values win."""
    # Jinja reads Python's spelling of JSON values, and trims the line end after a block.
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in sorted(variables.items())
    ]
    defaults = "".join(lines)
    return source if source.startswith(defaults) else defaults + source


def with_fixed_default(source: str, name: str) -> str:
    """The template in which the default that `with_defaults` gave this variable, if any, wins over a caller's value."""
    found = re.search(rf"\{{% if {name} is not defined %\}}(\{{% set {name} = .*%\}})\{{% endif %\}}\n", source)
    return found[1] + source if found else source


def _file_template(path: Path) -> str | None:
    if path.suffix.lower() != ".json":
        with open_text(path, detect_encoding(path)) as stream:
            return stream.read().lstrip("\ufeff")
    config = read_json_object(path)
    source = config if "conversation" in config else config.get("chat_template")
    if source is None or isinstance(source, str):
        return source
    try:
        if isinstance(source, list):
            return _from_named({entry["name"]: entry["template"] for entry in source})
        if "conversation" in source:
            return _from_rounds(source)
        return _from_named(source)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"The chat template in {path} is in no known form. Give it as one Jinja string.") from error


def _from_named(templates: dict[str, str]) -> str:
    """Of several templates, `transformers` takes `tool_use` for a row with tools and `default` otherwise."""
    if "tool_use" not in templates:
        return templates["default"]
    return "{% if tools %}" + templates["tool_use"] + "{% else %}" + templates["default"] + "{% endif %}"


def _from_rounds(config: dict[str, Any]) -> str:
    """PaddleNLP's older form, a system text and a (user, bot) pair of templates, as one template."""
    user, bot = config["conversation"]
    parts = [
        _untrimmed(config.get("system") or ""),
        "{% for message in messages %}",
        "{% set index = loop.index0 // 2 %}",
        "{% set is_first = index == 0 %}",
        "{% set is_last = loop.revindex <= 2 %}",
        "{% set length = (loop.length + 1) // 2 %}",
        "{% if message['role'] == 'user' %}{% set user = message['content'] %}",
        _untrimmed(user),
        "{% endif %}",
        "{% if message['role'] == 'assistant' %}{% set bot = message['content'] %}",
        _untrimmed(bot),
        "{% endif %}",
        "{% endfor %}",
    ]
    return "".join(parts)


def _untrimmed(source: str) -> str:
    """The empty expressions keep Jinja from trimming the white space at the edges."""
    return "{{ '' }}" + source + "{{ '' }}"
