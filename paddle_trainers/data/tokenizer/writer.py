"""Has a template write a conversation, and checks that the text holds all of it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace

from jinja2 import TemplateError

from paddle_trainers.data.io.records import RowError
from paddle_trainers.data.tokenizer.environment import JinjaTemplate
from paddle_trainers.data.tokenizer.messages import Chat, Message, as_json, is_plain
from paddle_trainers.data.tokenizer.thoughts import THOUGHT_FIELDS, thought_field, without_thought

# Text that no template has of its own, so that it can be found in what a template writes.
MARK = "Q7zMARKz7Q"
MARKED_ANSWER = {"role": "assistant", "content": MARK}


class ChatWriter:
    """Gives the template what `apply_chat_template` in `transformers` gives it."""

    def __init__(self, template: JinjaTemplate, special_tokens: Mapping[str, str]) -> None:
        self.template = template
        self._special_tokens = {name: text for name, text in special_tokens.items() if name in template.variables}

    def write(self, chat: Chat, *, as_prompt: bool = False) -> str:
        variables = {
            "documents": None,
            **self._special_tokens,
            **chat.variables,
            "messages": [_as_given(message, chat) for message in chat.messages],
            "tools": chat.tools or None,
            "add_generation_prompt": as_prompt,
        }
        try:
            return self.template.render(variables)
        except TemplateError as error:
            raise RowError(f"the chat template refuses the conversation ({str(error)!r})") from error

    def write_whole(self, chat: Chat, *, as_prompt: bool = False) -> str:
        """As `write`, but raises RowError if the text lacks a turn, a call or a tool. It may lack thoughts.

        A template may reword a turn, or have the same words elsewhere. So, unless the text plainly has everything, the
        conversation is written again with a mark on each of its parts.
        """
        text = self.write(chat, as_prompt=as_prompt)
        if not chat.tools and all(is_plain(turn) and turn["content"].strip() in text for turn in chat.messages):
            return text
        marks = _Marks()
        marked_text = self.write(marks.put_on(chat), as_prompt=as_prompt)
        for part in marks.missing_from(marked_text):
            raise RowError(f"the chat template leaves out {part}")
        return text


class _Marks:
    """Numbered marks, each of which stands for a part of a conversation."""

    def __init__(self) -> None:
        self._parts: dict[str, str] = {}

    def put_on(self, chat: Chat) -> Chat:
        messages = [self._on_turn(message, number) for number, message in enumerate(chat.messages, 1)]
        tools = [{**tool, "function": self._on_function(tool["function"], "a tool")} for tool in chat.tools]
        return replace(chat, messages=messages, tools=tools)

    def missing_from(self, text: str) -> Iterator[str]:
        shown = {piece.partition("q")[0] for piece in text.split(MARK)[1:]}
        return (part for number, part in self._parts.items() if number not in shown)

    def _new(self, part: str) -> str:
        number = str(len(self._parts))
        self._parts[number] = part
        return f"{MARK}{number}q"

    def _on_turn(self, message: Message, number: int) -> Message:
        part = turn_left_out(message, number)
        marked = dict(message)
        if message["role"] != "assistant" and message["content"].strip():
            marked["content"] = self._new(part) + message["content"] + self._new(part)
        elif without_thought(message["content"]).strip():
            marked["content"] += self._new(part)
        if "tool_calls" in message:
            calls = message["tool_calls"]
            marked["tool_calls"] = [{**call, "function": self._on_function(call["function"], part)} for call in calls]
        return marked

    def _on_function(self, function: Message, part: str) -> Message:
        marked = {**function, "name": function["name"] + self._new(part)}
        arguments = function.get("arguments")
        if arguments and isinstance(arguments, dict):
            marked["arguments"] = {**arguments, MARK: self._new(part)}
        return marked


def turn_left_out(message: Message, number: int) -> str:
    return f"all or part of turn {number} ({message['role']})"


def holds(text: str, part: str) -> bool:
    """Whether `text` has the words of `part`, as they are or escaped for JSON."""
    part = part.strip()
    if part in text or as_json(part)[1:-1] in text or json.dumps(part)[1:-1] in text:
        return True
    return "".join(part.split()) in "".join(text.split())


def _as_given(message: Message, chat: Chat) -> Message:
    """Templates differ in the field from which they read a thought, so it is in all of them."""
    if len(message) == 2:
        return message
    given = dict(message)
    thought = thought_field(message)
    if thought:
        given = dict.fromkeys(THOUGHT_FIELDS, thought) | given
    if "tool_calls" in message and chat.null_beside_calls:
        given["content"] = message["content"] or None
    if "tool_calls" in message and chat.arguments_as_text:
        given["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
    return given


def _with_arguments_as_text(call: Message) -> Message:
    function = call["function"]
    return {**call, "function": {**function, "arguments": as_json(function["arguments"])}}
