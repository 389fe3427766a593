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

# Text that no template has of its own, so that it can be found in what a template writes.
_MARK = "Q7zMARKz7Q"
_USER_TURN = {"role": "user", "content": "Hello"}
_MARKED_ANSWER = {"role": "assistant", "content": _MARK}


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """The characters of each trained turn, its end token included."""


def chosen_template(setting: str | None, tokenizer: TextTokenizer) -> str | None:
    """The source that the `chat_template` setting selects; None for no template."""
    if not setting:
        return tokenizer.chat_template
    if setting.lower() == "none":
        return None
    if setting.lower() == "default":
        return default_template(tokenizer)
    return named_template(setting)


def default_template(tokenizer: TextTokenizer) -> str:
    leading_text = tokenizer.decode(tokenizer.leading_ids, special_tokens=True)
    if leading_text == tokenizer.special_tokens.get("bos_token"):
        return "{{ bos_token }}" + DEFAULT_TEMPLATE
    return DEFAULT_TEMPLATE


class ChatTemplate:
    """A template, and what trial conversations show that it can write.

    What it would leave out (a system turn, tools, calls, results) is first written into turns that it does write.
    `adaptations` names those that have been needed so far.
    """

    def __init__(self, source: str, tokenizer: TextTokenizer) -> None:
        self.source = source
        self.adaptations: set[str] = set()
        self._template = compile_template(source)
        self._special_tokens = tokenizer.special_tokens
        self._added_token = _added_token_pattern(tokenizer)

        # An answer ends with the first added token that the template writes after it. If there is none, we add EOS.
        after_answer = self._text_after_answer()
        end_token = self._added_token.search(after_answer)
        if end_token:
            self.end_id: int = tokenizer.backend.token_to_id(end_token[0])
            self._before_end = after_answer[: end_token.start()]
            self._missing_end = ""
        else:
            self.end_id = tokenizer.eos_id
            self._before_end = ""
            self._missing_end = tokenizer.backend.id_to_token(tokenizer.eos_id)

        tools = [_trial_tool("f")]
        result = {"role": "tool", "content": _MARK, "name": "f", "tool_call_id": "call00001"}
        self._writes_system = self._shows_mark([{"role": "system", "content": _MARK}, _USER_TURN])
        self._writes_tools = self._shows_mark([_USER_TURN], [_trial_tool(_MARK)])
        self._writes_calls = not self._missing_end and self._shows_mark([_USER_TURN, _trial_call(_MARK)], tools)
        self._writes_results = self._shows_mark([_USER_TURN, _trial_call("f"), result], tools)

    def render(self, messages: list[Message], tools: Tools) -> Rendered:
        try:
            return self._render(messages, tools, tools_as_text=False)
        except RowError:
            uses_tools = tools or any("tool_calls" in message or message["role"] == "tool" for message in messages)
            if not uses_tools:
                raise
        # Some templates take one call a turn, or drop the text beside a call.
        return self._render(messages, tools, tools_as_text=True)

    def _render(self, messages: list[Message], tools: Tools, tools_as_text: bool) -> Rendered:
        if tools and (tools_as_text or not self._writes_tools):
            self.adaptations.add("tools are listed in the system turn")
            messages = _with_tools_in_system_turn(messages, tools)
            tools = []
        messages = self._adapt_turns(messages, tools_as_text)
        text = self._write(messages, tools)
        answers = []
        for index, message in enumerate(messages):
            written = text
            if is_trained(message):
                start, end = self._find_answer(text, messages, tools, index)
                answers.append((start, end))
                written = text[start:end]
            if not _is_written(message, written):
                raise RowError(f"the chat template leaves out all or part of turn {index + 1} ({message['role']})")
        return Rendered(text, answers)

    def _write(self, messages: list[Message], tools: Tools | None = None) -> str:
        try:
            return self._template.render(
                messages=messages,
                tools=tools or None,
                documents=None,
                add_generation_prompt=False,
                **self._special_tokens,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RowError(f"the chat template refuses the conversation ({str(error)[:200]!r})") from error

    def _text_after_answer(self) -> str:
        try:
            text = self._write([_USER_TURN, _MARKED_ANSWER])
        except RowError as error:
            raise UserError(f"The chat template does not work: {error}. Correct it, or set chat_template.") from error
        if _MARK not in text:
            raise UserError("The chat template does not write the assistant's turns. Correct it, or set chat_template.")
        return text.partition(_MARK)[2]

    def _shows_mark(self, messages: list[Message], tools: Tools | None = None) -> bool:
        try:
            return _MARK in self._write(messages, tools)
        except RowError:
            return False

    def _find_answer(self, text: str, messages: list[Message], tools: Tools, index: int) -> tuple[int, int]:
        """An answer is what changes when a mark takes its place, which holds even where earlier turns get reworded."""
        marked = self._write([*messages[:index], _MARKED_ANSWER, *messages[index + 1 :]], tools)
        before, found, after = marked.partition(_MARK)
        if not found:
            return 0, 0
        start = _shared_prefix_length(text, before)
        end = len(text) - _shared_suffix_length(text[start:], after)
        if not self._missing_end and text.startswith(self._before_end, end):
            # Any added token will do: some templates end the last answer with another one than the rest.
            end_token = self._added_token.match(text, end + len(self._before_end))
            if end_token:
                end = end_token.end()
        if "tool_calls" in messages[index] and index + 1 < len(messages):
            # The result's text can depend on the call, and would then count as part of it.
            up_to_call = self._write(messages[: index + 1], tools)
            if text.startswith(up_to_call):
                end = min(end, len(up_to_call))
        return start, end

    def _adapt_turns(self, messages: list[Message], tools_as_text: bool) -> list[Message]:
        """A turn that has become the user's is joined with a user turn that follows it."""
        adapted: list[Message] = []
        last_changed_role = False
        for original in messages:
            message = self._adapt_turn(original, tools_as_text)
            if last_changed_role and message["role"] == "user":
                previous = adapted.pop()
                message = {"role": "user", "content": f"{previous['content']}\n\n{message['content']}"}
            last_changed_role = message["role"] != original["role"]
            adapted.append(message)
        return adapted

    def _adapt_turn(self, message: Message, tools_as_text: bool) -> Message:
        if "tool_calls" in message and (tools_as_text or not self._writes_calls):
            self.adaptations.add("tool calls are written as <tool_call> text")
            message = _with_calls_as_text(message)
        role = message["role"]
        content = message["content"]
        if role == "tool" and (tools_as_text or not self._writes_results):
            self.adaptations.add("tool results are written as <tool_response> in a user turn")
            return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if role == "system" and not self._writes_system:
            self.adaptations.add("system text is put before the user's")
            return {"role": "user", "content": content}
        if role == "assistant" and self._missing_end:
            self.adaptations.add(f"answers are ended with {self._missing_end}")
            return {**message, "content": content + self._missing_end}
        return message


def _added_token_pattern(tokenizer: TextTokenizer) -> re.Pattern[str]:
    """Matches the longest added token; nothing, if the tokenizer has none."""
    tokens = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
    tokens.sort(key=len, reverse=True)
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _trial_tool(name: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "Test", "parameters": schema}}


def _trial_call(name: str) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _with_tools_in_system_turn(messages: list[Message], tools: Tools) -> list[Message]:
    listing = "\n".join(["<tools>", *map(as_json, tools), "</tools>"])
    first, *rest = messages
    if first["role"] == "system":
        return [{"role": "system", "content": f"{first['content']}\n\n{listing}"}, *rest]
    return [{"role": "system", "content": listing}, *messages]


def _with_calls_as_text(message: Message) -> Message:
    message = dict(message)
    parts = [message["content"]] if message["content"] else []
    for call in message.pop("tool_calls"):
        parts.append(f"<tool_call>\n{as_json(call['function'])}\n</tool_call>")
    message["content"] = "\n".join(parts)
    return message


def _is_written(message: Message, text: str) -> bool:
    """Whether `text` has the message's content and the names that it calls, as they are or escaped for JSON."""
    # Reasoning models' templates drop earlier turns' thoughts by design.
    content = message["content"].rpartition("</think>")[2].strip()
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    return all(part in text or as_json(part)[1:-1] in text for part in [content, *names])


def _shared_prefix_length(text: str, other: str) -> int:
    if text.startswith(other):  # The usual case, and far quicker.
        return len(other)
    return len(commonprefix([text, other]))


def _shared_suffix_length(text: str, other: str) -> int:
    if text.endswith(other):
        return len(other)
    return len(commonprefix([text[::-1], other[::-1]]))
