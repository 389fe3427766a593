"""Compiles chat templates, which come with downloaded models, so that they can reach nothing but their input."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_trainers.errors import UserError


class _GenerationTag(Extension):
    """Lets through the `{% generation %}` blocks with which some templates mark answers for `transformers`."""

    tags = {"generation"}

    def parse(self, parser: Any) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, less two costs that make up half of a short render."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's verdict depends only on the object's type and the name."""
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]

    def make_globals(self, d: Any) -> dict[str, Any]:
        return dict(super().make_globals(d))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(maxsize=8)
def compile_template(source: str) -> Template:
    """Jinja as chat templates are written for it: these options, helpers, and a `tojson` that leaves HTML alone."""
    sandbox = _Sandbox()
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **style: json.dumps(
        value, ensure_ascii=ensure_ascii, **style
    )
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    try:
        return sandbox.from_string(source)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise UserError(f"The chat template is not valid Jinja: {error}. Correct it, or set chat_template.") from error
