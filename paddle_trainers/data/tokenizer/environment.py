"""Jinja as chat templates are written for it. Compiling can take as long as rendering, so both are for the sandbox."""

import json
from collections.abc import Mapping, MutableMapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_trainers.data.tokenizer.sandbox import over_limit, restart_clock
from paddle_trainers.errors import UserError

# A template may write this many times the size of its input, and this many characters of its own.
MAX_GROWTH = 10
MAX_OWN_CHARACTERS = 1_000_000


class JinjaTemplate:
    """`variables` are the names that it reads. `date` is the day that `strftime_now` gives, if not the present."""

    def __init__(self, source: str, date: str | None = None) -> None:
        self.source = source
        self.date = date
        try:
            self.variables = meta.find_undeclared_variables(_compiled(source).environment.parse(source))
        except (TemplateError, SyntaxError, ValueError) as error:
            message = f"The chat template is not valid Jinja: {error}. Correct it, or set chat_template."
            raise UserError(message) from error

    def render(self, variables: Mapping[str, object]) -> str:
        """Raises TemplateError if the template fails."""
        restart_clock()
        now = datetime.fromisoformat(self.date) if self.date else datetime.now()
        try:
            text = _compiled(self.source).render(variables, strftime_now=now.strftime)
        except (MemoryError, OverflowError, RecursionError):
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateError(str(error)[:200]) from error
        if len(text) > MAX_OWN_CHARACTERS and len(text) > MAX_OWN_CHARACTERS + MAX_GROWTH * len(repr(variables)):
            raise over_limit(f"{MAX_OWN_CHARACTERS:,} characters more than {MAX_GROWTH} times the conversation")
        return text


class _GenerationTag(Extension):
    """Lets through the `{% generation %}` blocks with which some templates mark answers for `transformers`."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, less two costs that make up half of a short render."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _raise_exception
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


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:  # noqa: ANN401 (those of json.dumps)
    """Unlike Jinja's own, this leaves HTML and the order of keys alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    return _Environment().from_string(source)
