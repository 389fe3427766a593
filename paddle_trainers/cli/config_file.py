"""A run's config file, in JSON or YAML, however an editor saved it."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from paddle_trainers.console import printable
from paddle_trainers.data.io.encodings import check_text, detect_encoding, open_text
from paddle_trainers.data.io.records import MAX_NESTING, RowError, check_nesting, kind_of
from paddle_trainers.errors import UserError

MAX_CHARACTERS = 1_000_000
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[}}\]])")
# What copying from a web page leaves: a fence around the text, and a no-break space after a key.
_FENCE = re.compile(r"\A```\w*(?=\n)|(?<=\n)```\s*\Z")
_KEY_SPACE = re.compile("^( *\\w+:)\xa0", re.MULTILINE)
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does: `3e-5` is a number, while `no`, `007`, `1:30` and dates are text."""

    yaml_implicit_resolvers: dict[Any, Any] = {
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings:
            raise RowError(f"the key {key!r} is given twice; keep one")
        settings[key] = value
    return settings


def _parse_json(text: str) -> Any:
    """JSON, with the comments and last commas that editors' settings files allow. Positions are kept for errors."""
    for extra in (_COMMENT, _LAST_COMMA):
        text = extra.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    return json.loads(text, object_pairs_hook=_unique, strict=False)


def read_config(path: str | Path) -> dict[str, Any]:
    """The settings in a JSON or YAML file. Their names and types are the caller's to check."""
    path = Path(path).expanduser()
    with open_text(path, detect_encoding(path, advice="Convert it from its encoding")) as stream:
        text = stream.read(MAX_CHARACTERS + 1).lstrip("\ufeff").rstrip("\x1a")
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{path} is too large for a config. A data file goes in dataset_name_or_path.")
    text = _KEY_SPACE.sub(r"\1 ", _FENCE.sub("", text))
    if not text.strip():
        raise UserError(f"{path} is empty. A config holds settings by name, such as learning_rate: 3e-5.")
    is_json = path.suffix.lower() not in (".yaml", ".yml") and text.lstrip().startswith(("{", "[", "//", "/*"))
    try:
        check_text(text, "the file")
        settings = _parse_json(text) if is_json else yaml.load(text, _Loader)
        check_nesting(settings)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg.removesuffix(' at')})."
        ) from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(printable(f"{path}{line}: not valid YAML ({error.problem}).")) from error
    except RecursionError:
        raise UserError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(printable(f"{path}: {error}.")) from error
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        found = "keys that are not text" if isinstance(settings, dict) else kind_of(settings)
        raise UserError(f"{path} must hold settings by name, such as learning_rate: 3e-5, but it holds {found}.")
    return settings
