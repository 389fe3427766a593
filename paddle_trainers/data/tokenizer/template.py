"""Renders a conversation with a chat template, and finds the assistant's turns in the result."""

import re
from os.path import commonprefix
from typing import Any, NamedTuple

from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.tokenizer.messages import Message, Tools, as_json, is_trained
from paddle_trainers.data.tokenizer.sandbox import compile_template
from paddle_trainers.data.tokenizer.template_files import DEFAULT_TEMPLATE, named_template
from paddle_trainers.data.tokenizer.text_tokenizer import TextTokenizer
from paddle_trainers.errors import UserError

_MARK = "Q7zMARKz7Q"
_USER, _ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """The characters of each trained turn, its end token included."""


def chosen_template(setting: str | None, codec: TextTokenizer) -> str | None:
    """The source that the `chat_template` setting selects; None for no template."""
    if not setting:
        return codec.chat_template
    if setting.lower() == "none":
        return None
    return default_template(codec) if setting.lower() == "default" else named_template(setting)


def default_template(codec: TextTokenizer) -> str:
    starts_with_bos = codec.decode(codec.leading_ids, special_tokens=True) == codec.special_tokens.get("bos_token")
    return ("{{ bos_token }}" if starts_with_bos else "") + DEFAULT_TEMPLATE


class ChatTemplate:
    """A template, and what trial conversations show that it can write.

    What it would leave out (a system turn, tools, calls, results) is first written into turns that it does write.
    `adaptations` names those that have been needed so far.
    """

    def __init__(self, source: str, codec: TextTokenizer) -> None:
        self.source, self._tokens = source, codec.special_tokens
        self.adaptations: set[str] = set()
        self._template = compile_template(source)
        try:
            _, found, after = self._write([_USER, _ANSWER]).partition(_MARK)
        except RowError as error:
            raise UserError(f"The chat template does not work: {error}. Correct it, or set chat_template.") from error
        if not found:
            raise UserError("The chat template does not write the assistant's turns. Correct it, or set chat_template.")
        added = sorted((token.content for token in codec.backend.get_added_tokens_decoder().values()), key=len)
        self._added_token = re.compile("|".join(map(re.escape, reversed(added))) or "(?!)")
        end = self._added_token.search(after)
        self._before_end = after[: end.start()] if end else ""
        self._missing_end = "" if end else codec.backend.id_to_token(codec.eos_id)
        self.end_id: int = codec.backend.token_to_id(end[0]) if end else codec.eos_id

        def function(name: str) -> dict[str, Any]:
            schema = {"type": "object", "properties": {}, "required": []}
            return {"type": "function", "function": {"name": name, "description": "Test", "parameters": schema}}

        def call(name: str) -> Message:
            made = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {}}}
            return {"role": "assistant", "content": "", "tool_calls": [made]}

        result = {"role": "tool", "content": _MARK, "name": "f", "tool_call_id": "call00001"}
        self._writes_system = self._shows_mark([{"role": "system", "content": _MARK}, _USER])
        self._writes_tools = self._shows_mark([_USER], [function(_MARK)])
        self._writes_calls = not self._missing_end and self._shows_mark([_USER, call(_MARK)], [function("f")])
        self._writes_results = self._shows_mark([_USER, call("f"), result], [function("f")])

    def render(self, messages: list[Message], tools: Tools) -> Rendered:
        try:
            return self._locate(*self._adapted(messages, tools, spell_out=False))
        except RowError:
            if not tools and not any("tool_calls" in message or message["role"] == "tool" for message in messages):
                raise
        # Some templates take one call a turn, or drop the text beside a call.
        return self._locate(*self._adapted(messages, tools, spell_out=True))

    def _write(self, messages: list[Message], tools: Tools | None = None) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools or None, documents=None, add_generation_prompt=False, **self._tokens
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RowError(f"the chat template refuses the conversation ({str(error)[:200]!r})") from error

    def _shows_mark(self, messages: list[Message], tools: Tools | None = None) -> bool:
        try:
            return _MARK in self._write(messages, tools)
        except RowError:
            return False

    def _find_answer(self, text: str, messages: list[Message], tools: Tools, index: int) -> tuple[int, int]:
        """An answer is what changes when a mark takes its place, which holds even where earlier turns get reworded."""
        before, found, after = self._write([*messages[:index], _ANSWER, *messages[index + 1 :]], tools).partition(_MARK)
        if not found:
            return 0, 0
        start = len(before) if text.startswith(before) else len(commonprefix([text, before]))
        rest = text[start:]
        end = len(text) - (len(after) if rest.endswith(after) else len(commonprefix([rest[::-1], after[::-1]])))
        if not self._missing_end and text.startswith(self._before_end, end):
            # Any added token will do: some templates end the last answer with another one than the rest.
            token = self._added_token.match(text, end + len(self._before_end))
            end = token.end() if token else end
        if "tool_calls" in messages[index] and index + 1 < len(messages):
            # The result's text can depend on the call, and would then count as part of it.
            alone = self._write(messages[: index + 1], tools)
            end = min(end, len(alone)) if text.startswith(alone) else end
        return start, end

    def _locate(self, messages: list[Message], tools: Tools) -> Rendered:
        text = self._write(messages, tools)
        answers = []
        for index, message in enumerate(messages):
            written = text
            if is_trained(message):
                answers.append(self._find_answer(text, messages, tools, index))
                written = text[slice(*answers[-1])]
            # Reasoning models' templates drop earlier turns' thoughts by design.
            parts = [message["content"].rpartition("</think>")[2].strip()]
            parts += [call["function"]["name"] for call in message.get("tool_calls", ())]
            if any(part not in written and as_json(part)[1:-1] not in written for part in parts):
                raise RowError(f"the chat template leaves out all or part of turn {index + 1} ({message['role']})")
        return Rendered(text, answers)

    def _adapted(self, messages: list[Message], tools: Tools, spell_out: bool) -> tuple[list[Message], Tools]:
        if tools and (spell_out or not self._writes_tools):
            self.adaptations.add("tools are listed in the system turn")
            listing = "<tools>\n" + "".join(as_json(tool) + "\n" for tool in tools) + "</tools>"
            if messages[0]["role"] == "system":
                listing, messages = f"{messages[0]['content']}\n\n{listing}", messages[1:]
            messages, tools = [{"role": "system", "content": listing}, *messages], []
        adapted: list[Message] = []
        joinable = False
        for message in messages:
            role, content = message["role"], message["content"]
            if "tool_calls" in message and (spell_out or not self._writes_calls):
                self.adaptations.add("tool calls are written as <tool_call> text")
                calls = [f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
                content = "\n".join(filter(None, [content, *calls]))
                message = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
            if role == "tool" and (spell_out or not self._writes_results):
                self.adaptations.add("tool results are written as <tool_response> in a user turn")
                message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
            elif role == "system" and not self._writes_system:
                self.adaptations.add("system text is put before the user's")
                message = {"role": "user", "content": content}
            elif role == "assistant" and self._missing_end:
                self.adaptations.add(f"answers are ended with {self._missing_end}")
                message = {**message, "content": content + self._missing_end}
            if joinable and message["role"] == "user":
                message = {"role": "user", "content": f"{adapted.pop()['content']}\n\n{message['content']}"}
            joinable = message["role"] != role
            adapted.append(message)
        return adapted, tools
