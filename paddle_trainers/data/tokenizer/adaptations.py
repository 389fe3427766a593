"""Rewrites what a chat template cannot write (a system turn, tools, calls, results) into turns that it can."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from enum import Enum
from itertools import product

from paddle_trainers.data.tokenizer.messages import Chat, Message, Tools, as_json, is_plain


class Adaptation(Enum):
    """Each value completes the notice "the chat template cannot write all of the data, so ..."."""

    SYSTEM = "system text is put before the user's"
    TOOLS = "tools are listed in the system turn"
    CALLS = "tool calls are written as <tool_call> text"
    RESULTS = "tool results are written as <tool_response> in a user turn"


def candidates(chat: Chat, certain: Collection[Adaptation]) -> Iterator[tuple[Chat, list[Adaptation]]]:
    """The ways to give a template the conversation, from the least changed on, each with what it changes.

    Those that are `certain` are in all of them, if the conversation has anything to which they apply.
    """
    if not chat.tools and all(is_plain(message) for message in chat.messages):
        yield chat, []
        return
    possible = _possible(chat)
    choices = [[True] if each in certain else [False, True] for each in possible]
    for choice in sorted(product(*choices), key=sum):
        chosen = [each for each, is_chosen in zip(possible, choice, strict=True) if is_chosen]
        adapted = adapt(chat, chosen)
        yield adapted, chosen
        if Adaptation.CALLS in possible and Adaptation.CALLS not in chosen:
            yield replace(adapted, null_beside_calls=True), chosen
            yield replace(adapted, arguments_as_text=True), chosen
            yield replace(adapted, null_beside_calls=True, arguments_as_text=True), chosen


def adapt(chat: Chat, chosen: Collection[Adaptation]) -> Chat:
    """A turn that has become the user's is joined with a user turn that follows it."""
    if not chosen:
        return chat
    if Adaptation.TOOLS in chosen and chat.tools:
        chat = replace(chat, messages=_with_tools_in_system_turn(chat.messages, chat.tools), tools=[])
    adapted: list[Message] = []
    last_changed_role = False
    for original in chat.messages:
        message = _adapt_turn(original, chosen)
        if last_changed_role and message["role"] == "user":
            previous = adapted.pop()
            message = {"role": "user", "content": f"{previous['content']}\n\n{message['content']}"}
        last_changed_role = message["role"] != original["role"]
        adapted.append(message)
    return chat.with_messages(adapted)


def _possible(chat: Chat) -> list[Adaptation]:
    roles = {message["role"] for message in chat.messages}
    applies = {
        Adaptation.SYSTEM: "system" in roles or bool(chat.tools),
        Adaptation.TOOLS: bool(chat.tools),
        Adaptation.CALLS: any("tool_calls" in message for message in chat.messages),
        Adaptation.RESULTS: "tool" in roles,
    }
    return [each for each in Adaptation if applies[each]]


def _adapt_turn(message: Message, chosen: Collection[Adaptation]) -> Message:
    if "tool_calls" in message and Adaptation.CALLS in chosen:
        return _with_calls_as_text(message)
    if message["role"] == "tool" and Adaptation.RESULTS in chosen:
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if message["role"] == "system" and Adaptation.SYSTEM in chosen:
        return {"role": "user", "content": message["content"]}
    return message


def _with_tools_in_system_turn(messages: list[Message], tools: Tools) -> list[Message]:
    listing = "\n".join(["<tools>", *map(as_json, tools), "</tools>"])
    if messages and messages[0]["role"] == "system":
        first, *rest = messages
        return [{"role": "system", "content": f"{first['content']}\n\n{listing}"}, *rest]
    return [{"role": "system", "content": listing}, *messages]


def _with_calls_as_text(message: Message) -> Message:
    message = dict(message)
    parts = [message["content"]] if message["content"] else []
    for call in message.pop("tool_calls"):
        parts.append(f"<tool_call>\n{as_json(call['function'])}\n</tool_call>")
    message["content"] = "\n".join(parts)
    return message
