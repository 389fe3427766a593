"""Ollama's Modelfile, which has the prompts' layout as a template of Go's.

A Jinja template is a program, and cannot be translated in general. So it writes conversations whose turns are marks,
and the text between the marks becomes the Go template.
"""

import re
from typing import NamedTuple

from paddle_trainers.checkpoint.export.llama_cpp.prompts import PromptLayout
from paddle_trainers.checkpoint.export.llama_cpp.vocabulary import Vocabulary
from paddle_trainers.config.data import PLAIN_PROMPT
from paddle_trainers.data.io.records import RowError
from paddle_trainers.errors import UserError
from paddle_trainers.models.weights import GGUF_FILE

_MARK = "Z9qTURNq9Z"  # text that no template has of its own
_SYSTEM = f"{_MARK}system"
_IS_LAST = "{{- $last := eq (len (slice $.Messages $i)) 1 }}"
# A Modelfile has no escapes, and its reader drops what is not printable. A string of Go's has escapes.
_NEEDS_ESCAPE = re.compile(r'[^ -~]|["\\]')


class _Between(NamedTuple):
    """The text around the turns' own words, as Go templates."""

    before_only_question: str
    before_first_question: str
    before_middle_question: str
    before_last_question: str
    before_answer: str
    after_last_question: str


class Modelfile:
    """`text` is the file's. `limits` tell the user where Ollama differs from training."""

    def __init__(self, layout: PromptLayout, vocabulary: Vocabulary) -> None:
        self._layout = layout
        self._bos = vocabulary.added_bos
        # From the first {src} of prompt_template to the last: what a template writes for each of the user's turns.
        self._question = PLAIN_PROMPT.join(["", *layout.prompt_template.split(PLAIN_PROMPT)[1:-1], ""])
        self.limits: list[str] = []
        # A token that a Modelfile cannot spell still ends an answer, by its id in the GGUF file.
        stops = [token for token in vocabulary.stop_tokens if token.isprintable() and '"' not in token]
        lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{self._template()}"""']
        lines += [f'PARAMETER stop "{token}"' for token in stops]
        self.text = "\n".join(lines) + "\n"

    def _template(self) -> str:
        if self._layout.chat:
            try:
                return self._conversation_template()
            except RowError:
                self.limits.append("A Modelfile cannot express this chat template, so Ollama sends only the last turn.")
        try:
            before, after = self._around(1, None)
        except RowError as error:
            raise UserError(f"Cannot lay out a prompt for Ollama: {error}. Correct the chat template.") from error
        body = before + _with(self._question, PLAIN_PROMPT, ".Content") + after
        return "\n".join(
            ["{{- range $i, $_ := .Messages }}", _IS_LAST, "{{- if $last }}" + body + "{{ end }}{{ end }}"]
        )

    def _conversation_template(self) -> str:
        both = zip(self._between(_SYSTEM), self._between(None), strict=True)
        texts = _Between(*(_either("$.System", *pair) for pair in both))
        before_first = _either("$last", texts.before_only_question, texts.before_first_question)
        before_later = _either("$last", texts.before_last_question, texts.before_middle_question)
        question = [
            _either("$first", before_first, before_later),
            _with(self._question, PLAIN_PROMPT, ".Content"),
            _either("$last", texts.after_last_question, texts.before_answer),
        ]
        lines = [
            "{{- $first := true }}",
            "{{- range $i, $_ := .Messages }}",
            _IS_LAST,
            '{{- if eq .Role "user" }}' + "".join(question),
            "{{- $first = false }}",
            '{{- else if eq .Role "assistant" }}{{ .Content }}',
            "{{- end }}{{ end }}",
        ]
        return "\n".join(lines)

    def _between(self, system: str | None) -> _Between:
        """Raises RowError if the text between turns depends on more than their place at the start or the end."""
        only, after_only = self._around(1, system)
        first, *inner, last, after_last = self._around(7, system)
        before_answers = set(inner[::2])
        before_middles = set(inner[1::2])
        if len(before_answers) > 1 or len(before_middles) > 1 or after_only != after_last:
            raise RowError("the chat template writes each round in another way")
        return _Between(only, first, before_middles.pop(), last, before_answers.pop(), after_last)

    def _around(self, count: int, system: str | None) -> list[str]:
        """The Go templates before, between and after this many turns. Ollama adds the BOS itself."""
        marks = [f"{_MARK}{number}" for number in range(count)]
        rest = self._layout.prompt(marks, system).removeprefix(self._bos)
        texts = []
        for number, mark in enumerate(marks):
            text, found, rest = rest.partition(mark if number % 2 else self._question.replace(PLAIN_PROMPT, mark))
            if not found or mark in rest:
                raise RowError("the chat template does not write each turn once, as it is")
            texts.append(text)
        return [_with(text, _SYSTEM, "$.System") for text in [*texts, rest]]


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return "{{ if " + condition + " }}" + then + "{{ else }}" + otherwise + "{{ end }}"


def _with(text: str, mark: str, variable: str) -> str:
    """A Go template that writes the text, with the variable in the place of the mark."""
    return ("{{ " + variable + " }}").join(map(_literal, text.split(mark)))


def _literal(text: str) -> str:
    return '{{ "' + _NEEDS_ESCAPE.sub(_escape, text) + '" }}' if text else ""


def _escape(match: re.Match[str]) -> str:
    return r"\n" if match[0] == "\n" else f"\\U{ord(match[0]):08x}"
