"""A run's config file, in JSON or YAML, however an editor saved it."""

import json
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import json5
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from paddle_trainers.console import printable
from paddle_trainers.data.io.encodings import check_text, detect_encoding, open_text
from paddle_trainers.data.io.records import MAX_NESTING, check_nesting, kind_of
from paddle_trainers.errors import UserError

MAX_CHARACTERS = 1_000_000
# These two parsers are written in Python, and could take a minute over a file of that size.
MAX_YAML_CHARACTERS = 100_000
MAX_JSON5_CHARACTERS = 30_000

# What copying from a web page leaves: a fence around the text, and a no-break space after a key.
_FENCE = re.compile(r"\A```\w*(?=\n)|(?<=\n)```\s*\Z")
_KEY_SPACE = re.compile("^( *\\w+:)\xa0", re.MULTILINE)
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9_]*)")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_ILLEGAL_ESCAPE = "\\1"
_JSON5_ERROR = re.compile(r"<string>:(?P<line>\d+) (?P<reason>.*) at column (?P<column>\d+)", re.DOTALL)


class ConfigSyntaxError(ValueError):
    """What is wrong at a place in a config. Whoever catches it knows the file."""

    def __init__(self, reason: str, line: int, column: int | None = None) -> None:
        place = f"line {line}" if column is None else f"line {line}, column {column}"
        super().__init__(f"{place}: {reason}")


def read_config(path: str | Path) -> dict[str, Any]:
    """The settings in a JSON or YAML file. Their names and types are the caller's to check."""
    path = Path(path).expanduser()
    text = _read_text(path)
    is_json = path.suffix.lower() not in (".yaml", ".yml") and text.lstrip().startswith(("{", "[", "//", "/*"))
    try:
        check_text(text, "the file")
        settings = _parse_json(text) if is_json else _parse_yaml(text)
        check_nesting(settings)
    except ConfigSyntaxError as error:
        raise UserError(printable(f"{path}, {error}.")) from error
    except RecursionError:
        raise UserError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels.") from None
    except ValueError as error:
        raise UserError(printable(f"{path}: {error}.")) from error
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        found = "keys that are not text" if isinstance(settings, dict) else kind_of(settings)
        raise UserError(f"{path} must hold settings by name, such as learning_rate: 3e-5, but it holds {found}.")
    return settings


def _read_text(path: Path) -> str:
    with open_text(path, detect_encoding(path)) as stream:
        text = stream.read(MAX_CHARACTERS + 1).lstrip("\ufeff").rstrip("\x1a")
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{path} is too large for a config. A data file goes in dataset_name_or_path.")
    text = _FENCE.sub("", text)
    text = _KEY_SPACE.sub(r"\1 ", text)
    if not text.strip():
        raise UserError(f"{path} is empty. A config holds settings by name, such as learning_rate: 3e-5.")
    return text


def _given_twice(key: str) -> str:
    return f"the key {key!r} is given twice; keep one"


def _without_duplicates(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(_given_twice(key))
        values[key] = value
    return values


def _parse_json(text: str) -> object:
    """Plain JSON, or else JSON5, which has the comments and last commas that editors' settings files allow."""
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates, strict=False)
    except json.JSONDecodeError as error:
        if len(text) <= MAX_JSON5_CHARACTERS:
            return _parse_json5(text)
        reason = (
            f"not valid JSON ({error.msg.removesuffix(' at')}). Above {MAX_JSON5_CHARACTERS:,} characters, a config "
            "can have no comments or last commas"
        )
        raise ConfigSyntaxError(reason, error.lineno, error.colno) from error


def _parse_json5(text: str) -> object:
    text = _ESCAPE.sub(_refusing_unknown_escape, text)
    try:
        parsed = json5.loads(text, object_pairs_hook=_without_duplicates, strict=False)
    except ValueError as error:
        found = _JSON5_ERROR.fullmatch(str(error))
        if found is None:
            raise
        line = int(found["line"])
        column = int(found["column"])
        is_escape = text.split("\n")[line - 1][:column].endswith(_ILLEGAL_ESCAPE)
        reason = "a backslash must be written twice" if is_escape else found["reason"]
        raise ConfigSyntaxError(f"not valid JSON ({reason})", line, column) from error
    return json.loads(json.dumps(parsed))  # joins the halves of each \u pair, which json5 leaves apart


def _refusing_unknown_escape(escape: re.Match[str]) -> str:
    r"""JSON5 would read "C:\data" as "C:data". Such an escape becomes one that it refuses, outside a comment."""
    character = escape[1]
    return escape[0] if character in "\"'\\/bfnrtu" else _ILLEGAL_ESCAPE + character


def _expanded_size(node: Node, known: dict[int, int]) -> int:
    """About how many characters the node would take with every alias written out. `known` has it by `id`."""
    if isinstance(node, ScalarNode):
        return len(node.value) + 1
    if id(node) not in known:
        children = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[id(node)]


class _ConfigConstructor(SafeConstructor):
    """Builds plain values only. `007`, `0x10` and dates stay the text that was written."""

    def construct_document(self, node: Node) -> object:
        if _expanded_size(node, {}) > MAX_CHARACTERS:
            raise ValueError(f"its aliases stand for more than the limit of {MAX_CHARACTERS:,} characters. Use fewer")
        return super().construct_document(node)

    def construct_decimal_or_text(self, node: ScalarNode) -> int | str:
        return int(node.value.replace("_", "")) if _DECIMAL.fullmatch(str(node.value)) else self.construct_scalar(node)

    def construct_mapping(self, node: MappingNode, deep: bool = False) -> object:
        """The library's own check of duplicate keys passes over a mapping that merges another with `<<`."""
        keys = [key for key, _ in node.value if isinstance(key, ScalarNode)]
        seen = set()
        for key in keys:
            if key.value in seen:
                raise ConfigSyntaxError(_given_twice(key.value), key.start_mark.line + 1)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_ConfigConstructor.add_constructor("tag:yaml.org,2002:int", _ConfigConstructor.construct_decimal_or_text)
_ConfigConstructor.add_constructor("tag:yaml.org,2002:timestamp", _ConfigConstructor.construct_scalar)
_ConfigConstructor.add_constructor("tag:yaml.org,2002:value", _ConfigConstructor.construct_scalar)  # a lone `=`


def _parse_yaml(text: str) -> object:
    """YAML 1.2, in which `3e-5` is a number and `no` is text."""
    if len(text) > MAX_YAML_CHARACTERS:
        raise ValueError(
            f"a YAML config has at most {MAX_YAML_CHARACTERS:,} characters. Write a larger one as JSON; a data file "
            "goes in dataset_name_or_path"
        )
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _ConfigConstructor
    try:
        return yaml.load(text)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise ConfigSyntaxError(f"not valid YAML ({error.problem})", mark.line + 1) from error
    except (YAMLError, AssertionError, KeyError, TypeError) as error:  # the last three come of odd tags and keys
        raise ValueError(f"not valid YAML ({error})") from error
