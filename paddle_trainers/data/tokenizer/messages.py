"""Messages and tools in the form that chat templates expect, which is that of OpenAI's API."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_trainers.data.io.encodings import check_text
from paddle_trainers.data.io.records import RowError

# Both are parsed JSON. A message has `role` and `content`, and may have `tool_calls`, `weight` and more.
Message = dict[str, Any]
Tools = list[dict[str, Any]]


@dataclass(frozen=True)
class Chat:
    """What a template is given for one row. `variables` are the row's own `chat_template_kwargs`."""

    messages: list[Message]
    tools: Tools = field(default_factory=list)
    variables: Mapping[str, object] = field(default_factory=dict)
    is_prompt: bool = False
    """Whether the next answer is to be generated, and none is trained."""
    # Some templates expect a call as OpenAI's API sends it: with null for no text, or with JSON text for arguments.
    null_beside_calls: bool = False
    arguments_as_text: bool = False

    def with_messages(self, messages: list[Message]) -> "Chat":
        return replace(self, messages=messages)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def is_plain(message: Message) -> bool:
    """Whether it is a turn that every template can write."""
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def as_json(value: object, name: str = "tools") -> str:
    """`value` as a template's `tojson` writes it. `name` is the field that an error blames."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise RowError(f"field {name!r} holds a value that JSON cannot: {error}") from error
    check_text(text, f"field {name!r}")
    return text
