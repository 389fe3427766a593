"""Turns, tools and tool calls in OpenAI's or ShareGPT's spelling, as the messages that chat templates expect."""

import json
from typing import Any

from paddle_trainers.data.io.encodings import check_text
from paddle_trainers.data.io.fields import as_list, as_structure, as_text, is_blank
from paddle_trainers.data.io.records import RowError, kind_of, named_fields, quoted

Message = dict[str, Any]

MAX_TURNS = 1000
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")


def read_turns(value: Any, name: str) -> list[Message]:
    return [_read_turn(turn, f"{name}[{index}]") for index, turn in enumerate(as_list(value, name))]


def _read_turn(turn: Any, name: str) -> Message:
    if not isinstance(turn, dict):
        raise RowError(f"field {name!r} must be an object with a role and content, not {kind_of(turn)}")
    turn = named_fields(turn)
    role_key = "from" if "from" in turn and "role" not in turn else "role"
    content_key = "value" if "value" in turn and "content" not in turn else "content"
    spelled = as_text(turn.get(role_key), f"{name}.{role_key}").strip().lower()
    if spelled not in _ROLES:
        raise RowError(f"field {name!r} has the role {spelled[:60]!r}; known roles are {quoted(_ROLES)}")
    role, content = _ROLES[spelled], turn.get(content_key)

    calls_key = next((key for key in ("tool_calls", "function_call") if not is_blank(turn.get(key))), None)
    calls = _read_calls(turn[calls_key], f"{name}.{calls_key}") if calls_key else []
    if spelled == "function_call":
        calls, content = calls + _read_calls(content, f"{name}.{content_key}"), ""
    if calls and role != "assistant":
        raise RowError(f"field {name!r} has tool calls, which only an assistant turn can make")

    message: Message = {"role": role}
    message["content"] = "" if calls and is_blank(content) else _read_content(content, role, f"{name}.{content_key}")
    message.update({key: as_text(turn[key], f"{name}.{key}") for key in _PASSED_ON if not is_blank(turn.get(key))})
    if calls:
        message["tool_calls"] = calls
    if role == "assistant" and turn.get("weight") not in (None, 1):
        if turn["weight"] != 0:
            raise RowError(f"field '{name}.weight' must be 0 or 1")
        message["weight"] = 0
    return message


def _read_content(content: Any, role: str, name: str) -> str:
    parts = content if isinstance(content, list) and all(isinstance(part, dict) for part in content) else []
    if parts and all(part.get("type") == "text" for part in parts):
        return "".join(as_text(part.get("text"), name) for part in parts)
    if role == "tool" and isinstance(content, (dict, list)):
        return as_json(content, name)
    if parts:
        kinds = sorted({str(part.get("type")) for part in parts})
        raise RowError(f"field {name!r} has parts of type {quoted(kinds)}, and only text can be trained")
    return as_text(content, name)


def _read_calls(value: Any, name: str) -> list[dict[str, Any]]:
    value = as_structure(value, name)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = _function(call, name)
        arguments = function.get("arguments", function.get("parameters"))
        arguments = {} if is_blank(arguments) else as_structure(arguments, f"{name}.arguments")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    as_json(calls, name)
    return calls


def read_tools(value: Any, name: str) -> list[dict[str, Any]]:
    if is_blank(value):
        return []
    value = as_structure(value, name)
    tools = value if isinstance(value, list) else [value]
    as_json(tools, name)
    return [{"type": "function", "function": _function(tool, name)} for tool in tools]


def _function(item: Any, name: str) -> dict[str, Any]:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RowError(f"field {name!r} must hold functions, each an object with a name")
    return function


def as_json(value: Any, name: str = "tools") -> str:
    try:
        text = json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise RowError(f"field {name!r} holds a value that JSON cannot: {error}") from error
    check_text(text, f"field {name!r}")
    return text


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0
