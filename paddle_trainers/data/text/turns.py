"""Turns, tools and tool calls in OpenAI's or ShareGPT's spelling, as the messages that chat templates expect."""

from collections.abc import Mapping
from typing import Any

from paddle_trainers.data.io.fields import as_list, as_structure, as_text, is_blank
from paddle_trainers.data.io.records import RowError, kind_of, named_fields, quoted
from paddle_trainers.data.text.flags import TURN_FLAGS, is_marked_untrained, unread_marks
from paddle_trainers.data.tokenizer.messages import Message, Tools, as_json
from paddle_trainers.data.tokenizer.template_choice import GIVEN_VARIABLES
from paddle_trainers.data.tokenizer.thoughts import THOUGHT_FIELDS

_ROLE_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", "function_call"),
    "tool": ("tool", "observation", "function", "ipython"),
}
_ROLES = {spelling: role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings}
_PASSED_ON = ("name", "tool_call_id")
# The types of a content's parts, by what they hold.
_PART_TYPES = {
    "text": ("text", "input_text", "output_text"),
    "thought": ("reasoning", "thinking"),
    "call": ("tool_call",),
}
_PART_KINDS = {spelling: kind for kind, spellings in _PART_TYPES.items() for spelling in spellings}


def read_turns(value: object, name: str, flags: Mapping[str, bool], remarks: set[str]) -> list[Message]:
    """Adds to `remarks` what the turns hold that is not read."""
    turns = as_list(value, name)
    return [_read_turn(turn, f"{name}[{index}]", flags, remarks) for index, turn in enumerate(turns)]


def role_of(turn: object) -> str | None:
    """None if it is no turn, or has a role that we do not know."""
    if not isinstance(turn, dict):
        return None
    return _ROLES.get(str(turn.get("role", turn.get("from"))).strip().lower())


def read_variables(value: object, name: str) -> dict[str, object]:
    """A row's own `chat_template_kwargs`. Parquet gives a row the names of all the others, as null."""
    variables = {} if is_blank(value) else as_structure(value, name)
    if not isinstance(variables, dict):
        raise RowError(f"field {name!r} must be an object, not {kind_of(variables)}")
    taken = GIVEN_VARIABLES & variables.keys()
    if taken:
        raise RowError(f"field {name!r} cannot set {quoted(sorted(taken))}")
    as_json(variables, name)  # refuses what a template could not be given
    return {key: each for key, each in variables.items() if each is not None}


def read_tools(value: object, name: str) -> Tools:
    if is_blank(value):
        return []
    tools = _one_or_many(value, name)
    as_json(tools, name)  # refuses what a template could not write
    return [{"type": "function", "function": _function(tool, name)} for tool in tools]


def _read_turn(value: object, name: str, flags: Mapping[str, bool], remarks: set[str]) -> Message:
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
    message: Message = {"role": role, "content": ""}
    for key in _PASSED_ON:
        if not is_blank(turn.get(key)):
            message[key] = as_text(turn[key], f"{name}.{key}")
    for key in THOUGHT_FIELDS:
        if isinstance(turn.get(key), dict | list | bool) and turn[key]:  # such as a request's {"effort": "low"}
            remarks.add(f"a turn's {key!r} is {kind_of(turn[key])} and no text, so it is not trained")
        elif turn.get(key) and not is_blank(turn[key]):
            message[key] = as_text(turn[key], f"{name}.{key}")
    if calls:
        message["tool_calls"] = calls
    says_something = bool(calls) or any(key in message for key in THOUGHT_FIELDS)
    if not (says_something and is_blank(content)):
        _add_content(message, content, f"{name}.{content_key}")

    if "tool_calls" in message and role != "assistant":
        raise RowError(f"field {name!r} has tool calls, which only an assistant turn can make")
    if role == "assistant" and is_marked_untrained(turn, name, flags):
        message["weight"] = 0
    elif role == "assistant":
        remarks.update(unread_marks(turn))
    return message


def _add_content(message: Message, content: object, name: str) -> None:
    role = message["role"]
    parts = content if isinstance(content, list) and all(isinstance(part, dict) for part in content) else []
    types = {str(part.get("type")) for part in parts}
    known = _PART_KINDS if role == "assistant" else _PART_TYPES["text"]
    unknown = sorted(types.difference(known))
    if parts and not unknown:
        for index, part in enumerate(parts):
            _add_part(message, part, f"{name}[{index}]")
    elif role == "tool" and isinstance(content, dict | list):
        message["content"] = as_json(content, name)
    elif parts:
        raise RowError(f"field {name!r} has parts of type {quoted(unknown)}, and only text can be trained")
    else:
        message["content"] = as_text(content, name)


def _add_part(message: Message, part: Mapping[str, object], name: str) -> None:
    """A part holds its text under `text`, under `value`, or under the name of its type."""
    part_type = str(part["type"])
    key = next((key for key in ("text", "value", part_type) if part.get(key) is not None), "text")
    if message["role"] == "assistant" and is_marked_untrained(part, name, TURN_FLAGS):
        raise RowError(f"field {name!r} is marked as untrained, which only a whole turn can be")
    if _PART_KINDS[part_type] == "call":
        message.setdefault("tool_calls", []).extend(_read_calls(part.get(key), f"{name}.{key}"))
        return
    field = "content" if _PART_KINDS[part_type] == "text" else "reasoning_content"
    message[field] = message.get(field, "") + as_text(part.get(key), f"{name}.{key}")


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
