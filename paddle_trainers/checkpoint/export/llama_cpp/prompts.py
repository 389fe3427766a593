"""How a run laid out its prompts, with `prompt_template` and with its chat template, for llama.cpp to do the same."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle

from paddle_trainers.checkpoint.export.source import ExportSource
from paddle_trainers.config.data import PLAIN_PROMPT, DataSettings
from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.text.prompts import stop_ids
from paddle_trainers.data.tokenizer.messages import Chat
from paddle_trainers.data.tokenizer.template import ChatTemplate
from paddle_trainers.data.tokenizer.template_choice import default_template
from paddle_trainers.data.tokenizer.template_files import with_fixed_default

_JINJA_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})
# Goes before a chat template, and gives it the user's turns with `prompt_template` around them.
_WRAP_USER_TURNS = (
    "{%- set wrapped = namespace(turns=[]) -%}"
    "{%- for turn in messages -%}"
    "{%- if turn['role'] == 'user' -%}"
    "{%- set wrapped.turns = wrapped.turns + [{'role': 'user', 'content': WRAPPED }] -%}"
    "{%- else -%}"
    "{%- set wrapped.turns = wrapped.turns + [turn] -%}"
    "{%- endif -%}"
    "{%- endfor -%}"
    "{%- set messages = wrapped.turns -%}"
    "{{ '' }}"
)


class PromptLayout:
    """Without a chat template a model has seen no conversation, so only the last message is its prompt.

    A chat model that was tuned on plain text keeps its template.
    """

    def __init__(self, source: ExportSource) -> None:
        self.prompt_template = source.prompt_template
        self.chat = source.chat or source.tokenizer.chat_template is not None
        self.stop_ids = stop_ids(DataSettings(), source.tokenizer, chat=self.chat)
        if self.chat:
            tokenizer = source.tokenizer
            self._source = tokenizer.chat_template or default_template(tokenizer)
            self._template = ChatTemplate(self._source, tokenizer, source.settings.get("chat_template_date"))

    def prompt(self, turns: Sequence[str], system: str | None = None) -> str:
        """The text before the next answer. The turns are the user's and the model's by turns, the user's first.

        Raises RowError if the chat template refuses them.
        """
        if not self.chat:
            return self._wrapped(turns[-1])
        messages = [] if system is None else [{"role": "system", "content": system}]
        for role, content in zip(cycle(("user", "assistant")), turns):
            messages.append({"role": role, "content": self._wrapped(content) if role == "user" else content})
        return self._template.render(Chat(messages, is_prompt=True)).prompt

    def examples(self) -> list[str]:
        """The prompts of one round and of two, as far as the chat template writes them."""
        prompts = []
        for turns in (["Hello"], ["Hello", "Good day", "Goodbye"]):
            with suppress(RowError):
                prompts.append(self.prompt(turns))
        return prompts

    def jinja(self) -> str:
        """One chat template that does it all."""
        if not self.chat:
            return "{{ " + self._wrapping("messages[-1]['content']") + " }}"
        source = with_fixed_default(self._source, "enable_thinking")  # which llama.cpp sets, asked or not
        if self.prompt_template == PLAIN_PROMPT:
            return source
        return _WRAP_USER_TURNS.replace("WRAPPED", self._wrapping("turn['content']")) + source

    def _wrapped(self, text: str) -> str:
        return self.prompt_template.replace(PLAIN_PROMPT, text)

    def _wrapping(self, variable: str) -> str:
        """`_wrapped` as a Jinja expression."""
        texts = [f"'{text.translate(_JINJA_ESCAPES)}'" for text in self.prompt_template.split(PLAIN_PROMPT)]
        return f" + {variable} + ".join(texts)
