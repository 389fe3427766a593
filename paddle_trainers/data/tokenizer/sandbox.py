"""Compiles chat templates, which come with downloaded models, so that they can reach nothing but their input."""

import json
from collections.abc import MutableMapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_trainers.errors import UserError


class _GenerationTag(Extension):
    """Lets through the `{% generation %}` blocks with which some templates mark answers for `transformers`."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, less two costs that make up half of a short render."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        """Jinja's verdict depends only on the object's type and the name."""
        key = (type(obj), attr)
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]

    def make_globals(self, d: MutableMapping[str, object] | None) -> dict[str, object]:
        """Each render copies the globals, which is slow for Jinja's ChainMap."""
        return dict(super().make_globals(d))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:  # noqa: ANN401 (those of json.dumps)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def compile_template(source: str) -> Template:
    """Jinja as chat templates are written for it: these options, helpers, and a `tojson` that leaves HTML alone."""
    sandbox = _Sandbox()
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    try:
        return sandbox.from_string(source)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise UserError(f"The chat template is not valid Jinja: {error}. Correct it, or set chat_template.") from error
