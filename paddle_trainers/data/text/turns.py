"""Turns, tools and tool calls in OpenAI's or ShareGPT's spelling, as the messages that chat templates expect."""

from collections.abc import Mapping
from typing import Any

from paddle_trainers.data.io.fields import as_list, as_structure, as_text, is_blank
from paddle_trainers.data.io.records import RowError, kind_of, named_fields, quoted
from paddle_trainers.data.tokenizer.messages import Message, Tools, as_json

_ROLE_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", "function_call"),
    "tool": ("tool", "observation", "function", "ipython"),
}
_ROLES = {spelling: role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")


def read_turns(value: object, name: str) -> list[Message]:
    return [_read_turn(turn, f"{name}[{index}]") for index, turn in enumerate(as_list(value, name))]


def read_tools(value: object, name: str) -> Tools:
    if is_blank(value):
        return []
    tools = _one_or_many(value, name)
    as_json(tools, name)  # refuses what a template could not write
    return [{"type": "function", "function": _function(tool, name)} for tool in tools]


def _read_turn(value: object, name: str) -> Message:
    if not isinstance(value, dict):
        raise RowError(f"field {name!r} must be an object with a role and content, not {kind_of(value)}")
    turn = named_fields(value)
    role_key = "from" if "from" in turn and "role" not in turn else "role"
    content_key = "value" if "value" in turn and "content" not in turn else "content"
    spelling = as_text(turn.get(role_key), f"{name}.{role_key}").strip().lower()
    if spelling not in _ROLES:
        raise RowError(f"field {name!r} has the role {spelling[:60]!r}; known roles are {quoted(_ROLES)}")
    role = _ROLES[spelling]
    content = turn.get(content_key)

    calls = _calls_beside_content(turn, name)
    if spelling == "function_call":  # ShareGPT has the call in place of the content
        calls += _read_calls(content, f"{name}.{content_key}")
        content = ""
    if calls and role != "assistant":
        raise RowError(f"field {name!r} has tool calls, which only an assistant turn can make")

    message: Message = {"role": role}
    message["content"] = "" if calls and is_blank(content) else _read_content(content, role, f"{name}.{content_key}")
    for key in _PASSED_ON:
        if not is_blank(turn.get(key)):
            message[key] = as_text(turn[key], f"{name}.{key}")
    if calls:
        message["tool_calls"] = calls
    if role == "assistant" and turn.get("weight") not in (None, 1):
        if turn["weight"] != 0:
            raise RowError(f"field '{name}.weight' must be 0 or 1")
        message["weight"] = 0
    return message


def _read_content(content: object, role: str, name: str) -> str:
    parts = content if isinstance(content, list) and all(isinstance(part, dict) for part in content) else []
    if parts and all(part.get("type") == "text" for part in parts):
        return "".join(as_text(part.get("text"), name) for part in parts)
    if role == "tool" and isinstance(content, dict | list):
        return as_json(content, name)
    if parts:
        kinds = sorted({str(part.get("type")) for part in parts})
        raise RowError(f"field {name!r} has parts of type {quoted(kinds)}, and only text can be trained")
    return as_text(content, name)


def _calls_beside_content(turn: Mapping[str, object], name: str) -> list[dict[str, Any]]:
    for key in ("tool_calls", "function_call"):
        if not is_blank(turn.get(key)):
            return _read_calls(turn[key], f"{name}.{key}")
    return []


def _read_calls(value: object, name: str) -> list[dict[str, Any]]:
    calls = [_read_call(call, name) for call in _one_or_many(value, name)]
    as_json(calls, name)  # refuses what a template could not write
    return calls


def _read_call(call: object, name: str) -> dict[str, Any]:
    function = _function(call, name)
    arguments = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(arguments) else as_structure(arguments, f"{name}.arguments")
    call_id = {"id": call["id"]} if isinstance(call, dict) and call.get("id") else {}
    return {**call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _one_or_many(value: object, name: str) -> list[object]:
    parsed = as_structure(value, name)
    return parsed if isinstance(parsed, list) else [parsed]


def _function(item: object, name: str) -> dict[str, Any]:
    """The function of a tool or a call, with or without OpenAI's wrapping object."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RowError(f"field {name!r} must hold functions, each an object with a name")
    return function
